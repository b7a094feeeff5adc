//! An HTTPS upstream, reached directly and through a proxy.

use std::{fs, io::BufReader, net::TcpStream, process::Command, sync::Arc};

use hyper_util::rt::{TokioExecutor, TokioIo};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::support::*;

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A gateway to `api` that trusts this authority alone.
    fn serve(&self, home: &Home, api: &Api) -> Command {
        fs::write(home.path("roots.pem"), self.0.pem()).unwrap();
        let mut command = home.serve(&format!("https://{}", api.address));
        command.env("SSL_CERT_FILE", "roots.pem");
        command
    }

    fn server_config(&self, name: &str) -> ServerConfig {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([name.into()]).unwrap().signed_by(&key, &self.0).unwrap();
        #[expect(deprecated, reason = "the gateway uses ring too")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], key.into());
        config.unwrap()
    }

    /// The server's end of a connection, with a certificate for `name`.
    fn secure(&self, peer: Peer, name: &str) -> Peer<StreamOwned<ServerConnection, TcpStream>> {
        let connection = ServerConnection::new(Arc::new(self.server_config(name))).unwrap();
        Peer(BufReader::new(StreamOwned::new(connection, peer.0.into_inner())))
    }

    fn answer(&self, peer: Peer) -> Message {
        let mut upstream = self.secure(peer, "127.0.0.1");
        let request = upstream.read();
        upstream.send(&success());
        request
    }
}

#[test]
fn a_trusted_upstream_is_reached_and_no_proxy_is_honoured() {
    let (home, api, proxy, authority) = (Home::new(""), Api::start(), Api::start(), Authority::new());
    let gateway = Gateway::start(
        authority.serve(&home, &api).env("HTTPS_PROXY", proxy.url()).env("NO_PROXY", "127.0.0.1"),
    );
    let mut caller = gateway.send(&call());
    assert_eq!(authority.answer(api.accept()).body, call().body);
    assert_eq!(caller.read().body, success().body);
}

#[test]
fn an_untrusted_or_misnamed_certificate_is_sent_nothing() {
    let (home, api, trusted) = (Home::new(""), Api::start(), Authority::new());
    let gateway = Gateway::start(&mut trusted.serve(&home, &api));
    for (authority, name) in [(&Authority::new(), "127.0.0.1"), (&trusted, "other.test")] {
        let mut caller = gateway.send(&call());
        assert!(std::io::BufRead::fill_buf(&mut authority.secure(api.accept(), name).0).is_err());
        assert_says(&assert_own_error(&caller.read(), 502, "api_error", "unreachable"), "certificate");
    }
}

#[test]
fn a_bad_certificate_is_retried_only_after_the_upstream_has_answered() {
    let (home, api, trusted) = (Home::new(""), Api::start(), Authority::new());
    let gateway = Gateway::start(&mut trusted.serve(&home, &api));
    let mut first = gateway.send(&call());
    trusted.answer(api.accept());
    first.read();
    let mut second = gateway.send(&call());
    assert!(std::io::BufRead::fill_buf(&mut Authority::new().secure(api.accept(), "127.0.0.1").0).is_err());
    trusted.answer(api.accept());
    assert_eq!(second.read().status(), 200);
}

#[test]
fn a_proxy_that_wants_a_password_is_reported_at_once() {
    let (home, api, proxy) = (Home::new(""), Api::start(), Api::start());
    let gateway = Gateway::start(Authority::new().serve(&home, &api).env("HTTPS_PROXY", proxy.url()));
    let mut caller = gateway.send(&call());
    proxy.answer(&Message::reply(407));
    assert_says(&assert_own_error(&caller.read(), 502, "api_error", "unreachable"), "authorization");
}

#[test]
fn https_proxy_is_asked_for_a_tunnel_and_shown_no_key() {
    let (home, api, proxy, authority) =
        (Home::new("max_attempts = 1"), Api::start(), Api::start(), Authority::new());
    let url = format!("http://me:hunter2@{}", proxy.address);
    let gateway = Gateway::start(authority.serve(&home, &api).env("HTTPS_PROXY", url));
    let (mut caller, mut tunnel) = (gateway.send(&call()), proxy.accept());
    let connect = tunnel.read();
    assert_eq!(connect.line, format!("CONNECT {} HTTP/1.1", api.address));
    assert_eq!(
        [connect.header("proxy-authorization"), connect.header("x-api-key")],
        ["Basic bWU6aHVudGVyMg==", ""]
    );
    tunnel.write("HTTP/1.1 200 Connection established\r\n\r\n");
    let seen = authority.answer(tunnel);
    assert_eq!([seen.header("proxy-authorization"), seen.header("x-api-key")], ["", KEY]);
    assert_eq!(caller.read().body, success().body);

    let mut caller = gateway.send(&call());
    proxy.answer(&Message::reply(407));
    let message = assert_own_error(&caller.read(), 502, "api_error", "unreachable");
    assert_says(&message, &format!("through the proxy {}", proxy.url()));
    assert!(!message.contains("hunter2") && !gateway.stop().contains("hunter2"));
    api.assert_idle();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_http2_upstreams_limit_on_streams_is_no_limit_on_calls() {
    const CALLS: usize = 250;
    let (home, api, authority) = (Home::new(""), Api::start(), Authority::new());
    let gateway = Gateway::start(&mut authority.serve(&home, &api));
    let mut config = authority.server_config("127.0.0.1");
    config.alpn_protocols = vec![b"h2".into()];
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    // No call is answered until all are at the API.
    let (all_here, runtime) = (Arc::new(tokio::sync::Barrier::new(CALLS)), tokio::runtime::Handle::current());
    let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
        let all_here = all_here.clone();
        async move {
            assert_eq!(request.headers()["x-api-key"], KEY);
            all_here.wait().await;
            http::Response::builder().body(http_body_util::Full::new(bytes::Bytes::from(success().body)))
        }
    });
    std::thread::spawn(move || {
        for stream in api.connections() {
            let (acceptor, service) = (acceptor.clone(), service.clone());
            runtime.spawn(async move {
                stream.set_nonblocking(true).unwrap();
                let Ok(stream) = acceptor.accept(tokio::net::TcpStream::from_std(stream).unwrap()).await
                else {
                    return;
                };
                let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                _ = server.max_concurrent_streams(100).serve_connection(TokioIo::new(stream), service).await;
            });
        }
    });
    for mut caller in Vec::from_iter((0..CALLS).map(|_| gateway.send(&call()))) {
        assert_eq!(caller.read().body, success().body);
    }
}
