//! Accepts connections, and refuses them for the length of an outage that says so.

use std::{net::SocketAddr, pin::pin, time::Duration};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time,
};

use super::Emulator;

const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const OUTAGE_POLL: Duration = Duration::from_millis(10);

pub(super) async fn serve(emulator: Emulator, mut listener: TcpListener) {
    let mut connections = JoinSet::new();
    let address = listener.local_addr().ok().filter(|_| emulator.refuses_connections);
    loop {
        let (open, closing) = watch::channel(());
        let accepting = accept(&emulator, &listener, &mut connections, closing);
        let Some(address) = address else { return accepting.await };
        tokio::select! {
            () = accepting => {}
            () = until_unreachable_is(&emulator, true) => {}
        }
        drop(listener);
        drop(open);
        until_unreachable_is(&emulator, false).await;
        listener = listen_again(address).await;
    }
}

async fn accept(
    emulator: &Emulator,
    listener: &TcpListener,
    connections: &mut JoinSet<()>,
    closing: watch::Receiver<()>,
) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Usually no descriptor is left, and retrying at once would spin.
            time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        connections.spawn(serve_connection(emulator.clone(), socket, closing.clone()));
    }
}

/// Once `closing` has lost its sender, a reply in progress is finished and the connection closed.
async fn serve_connection(emulator: Emulator, socket: TcpStream, mut closing: watch::Receiver<()>) {
    // This fails only on a socket that is already dead, which hyper is about to find out.
    socket.set_nodelay(true).ok();
    let service = service_fn(move |request| emulator.clone().answer(request));
    let mut connection = pin!(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    tokio::select! {
        _ = &mut connection => return,
        _ = closing.changed() => connection.as_mut().graceful_shutdown(),
    }
    connection.await.ok();
}

async fn until_unreachable_is(emulator: &Emulator, wanted: bool) {
    while emulator.api().is_unreachable(emulator.now()) != wanted {
        time::sleep(OUTAGE_POLL).await;
    }
}

/// Another socket may hold the port for a moment.
async fn listen_again(address: SocketAddr) -> TcpListener {
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => return listener,
            Err(_) => time::sleep(ACCEPT_PAUSE).await,
        }
    }
}
