//! Listening sockets.

use std::{
    io::{self, ErrorKind},
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    time::sleep,
};

/// The kernel cuts this to its own limit.
const BACKLOG: u32 = 65_535;

pub async fn resolve(address: &str, flag: &str) -> Result<SocketAddr> {
    let mut found = tokio::net::lookup_host(address).await.into_iter().flatten();
    found.next().with_context(|| format!("{flag} must be an address such as 127.0.0.1:8429, not {address:?}"))
}

pub async fn bind(address: &str, flag: &str) -> Result<TcpListener> {
    let address = resolve(address, flag).await?;
    listen(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!(
            "{address} is already in use; stop what listens there, or choose another port with {flag}"
        ),
        _ => anyhow!("cannot listen on {address} ({error}); choose another address with {flag}"),
    })
}

/// A free port on this machine alone.
pub fn bind_loopback() -> Result<(TcpListener, SocketAddr)> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let listener = listen(address).context("cannot listen on 127.0.0.1")?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                _ = stream.set_nodelay(true);
                return stream;
            }
            // Out of descriptors or memory, which passes.
            Err(_) => sleep(Duration::from_millis(20)).await,
        }
    }
}

/// Returns the limit now in force.
pub fn raise_descriptor_limit() -> u64 {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // macOS states no hard limit, yet refuses more than 10,240.
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum.or(Some(10_240)), maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
