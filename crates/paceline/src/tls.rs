//! TLS, as a server for callers and as a client of the upstream.

use std::{io, path::Path, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use arc_swap::ArcSwap;
use rustls::{
    ClientConfig, Error, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::either::Either;

use crate::files::lines::read_text;

pub const PROTOCOLS: [&[u8]; 2] = [b"h2", b"http/1.1"];

/// A reload replaces it, and connections that are open keep the one that they began with.
pub type Certificate = Arc<ArcSwap<ServerConfig>>;
pub type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn client() -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    // The verifier of macOS asks the keychain, and knows nothing of that variable.
    let builder = match std::env::var_os("SSL_CERT_FILE").filter(|_| cfg!(target_os = "macos")) {
        Some(path) => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(read_certificates(path.as_ref(), "SSL_CERT_FILE")?);
            builder.with_root_certificates(roots)
        }
        None => builder.with_platform_verifier().context(
            "cannot load the system's root certificates; install ca-certificates, or set SSL_CERT_FILE",
        )?,
    };
    Ok(builder.with_no_client_auth())
}

pub fn server(certificate: &Path, key: &Path) -> Result<ServerConfig> {
    let chain = read_certificates(certificate, "--tls-cert")?;
    // The parser's own error may quote a line of the key.
    let private_key =
        PrivateKeyDer::from_pem_slice(read_pem(key, "--tls-key")?.as_bytes()).map_err(|_| {
            anyhow!(
                "--tls-key {} holds no private key in PEM form, or one that needs a password",
                key.display()
            )
        })?;
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let certificate = certificate.display();
    let key = key.display();
    let mut config =
        builder.with_no_client_auth().with_single_cert(chain, private_key).map_err(|error| match error {
            Error::InconsistentKeys(_) => anyhow!(
                "the certificate in --tls-cert {certificate} does not match the key in --tls-key {key}"
            ),
            error => anyhow!("--tls-cert {certificate} and --tls-key {key} cannot be used: {error}"),
        })?;
    config.alpn_protocols = PROTOCOLS.map(Vec::from).into();
    Ok(config)
}

fn read_pem(path: &Path, source: &str) -> Result<String> {
    read_text(path).with_context(|| format!("cannot read {source} {} as a PEM file", path.display()))
}

fn read_certificates(path: &Path, source: &str) -> Result<Vec<CertificateDer<'static>>> {
    let text = read_pem(path, source)?;
    let chain: Vec<_> =
        CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>().unwrap_or_default();
    ensure!(!chain.is_empty(), "{source} {} holds no certificate in PEM form", path.display());
    Ok(chain)
}

/// Shakes hands if there is a certificate. Also gives whether the caller speaks HTTP/2.
pub async fn open(stream: TcpStream, certificate: Option<&Certificate>) -> io::Result<(Stream, bool)> {
    let Some(certificate) = certificate else {
        let mut start = [0; 3];
        stream.peek(&mut start).await?;
        return Ok((Either::Left(stream), &start == b"PRI"));
    };
    let stream = TlsAcceptor::from(certificate.load_full()).accept(stream).await?;
    let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    Ok((Either::Right(Box::new(stream)), is_http2))
}
