//! The server side's sockets. Each accepted connection has a descriptor kept for its upstream call;
//! the rest wait in the kernel's backlog, where they cost none.

use std::{
    convert::Infallible,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use http::{HeaderValue, Request, Version, header};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulConnection,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutStream;
use tokio_util::{either::Either, sync::CancellationToken, task::TaskTracker};

use super::{Endpoint, Gateway, Reply};
use crate::{
    net::{accept, raise_descriptor_limit},
    tls,
};

/// For the admin port, the state, name lookups and connections that are closing.
const SPARE_DESCRIPTORS: u64 = 96;
/// Also the most that is read at once. A connection keeps its largest buffer for as long as it lasts.
const LARGEST_HEAD: usize = 32 << 10;
/// Longer than clients keep an idle connection, so that they are the ones to close it.
const IDLE_FOR: Duration = Duration::from_secs(120);
/// When others wait to connect: how long one that has been answered may stay idle.
const CROWDED_IDLE_FOR: Duration = Duration::from_secs(2);
/// A caller that has stopped reading would keep its slot and its upstream call for ever.
const LONGEST_STALL: Duration = Duration::from_secs(120);
/// Calls that wait in line hold their streams, so a caller needs far more than is usual.
const MOST_STREAMS: u32 = 2_000;
/// Uploads that wait for room in memory fill their streams' windows, and must leave some for the others.
const CONNECTION_WINDOW: u32 = 16 << 20;
const STREAM_WINDOW: u32 = 512 << 10;
/// For calls that are cut off before their reply to be told so.
const CUT_OFF_GRACE: Duration = Duration::from_millis(500);

pub struct Connections {
    room: Arc<Semaphore>,
    crowded: Notify,
    /// Cancelled when no more calls are taken.
    pub closing: CancellationToken,
    /// Cancelled when those that run are to end at once.
    pub(super) cut_off: CancellationToken,
    open: TaskTracker,
}

impl Connections {
    pub(super) fn new() -> Self {
        let room = (raise_descriptor_limit().saturating_sub(SPARE_DESCRIPTORS) / 2).clamp(1, 1 << 20);
        let room = Arc::new(Semaphore::new(room as usize));
        Self {
            room,
            crowded: Notify::new(),
            closing: CancellationToken::new(),
            cut_off: CancellationToken::new(),
            open: TaskTracker::new(),
        }
    }

    /// Takes effect at once. The future ends when every connection has given its last reply.
    pub(super) fn close(&self) -> impl Future<Output = ()> {
        self.closing.cancel();
        self.open.close();
        self.open.wait()
    }

    async fn make_room(&self) -> Option<OwnedSemaphorePermit> {
        let mut room = pin!(self.room.clone().acquire_owned());
        loop {
            match timeout(Duration::from_millis(250), &mut room).await {
                Ok(room) => return room.ok(),
                Err(_) => self.crowded.notify_waiters(),
            }
        }
    }
}

pub(super) async fn serve(gateway: Arc<Gateway>, listener: TcpListener, endpoint: Arc<Endpoint>) {
    loop {
        let stream = accept(&listener).await;
        let Some(room) = gateway.connections.make_room().await else { return };
        gateway.connections.open.spawn(serve_connection(gateway.clone(), stream, endpoint.clone(), room));
    }
}

/// What a connection's requests have in common.
struct Connection {
    gateway: Arc<Gateway>,
    endpoint: Arc<Endpoint>,
    has_asked: AtomicBool,
    lacks_chunks: AtomicBool,
}

impl Connection {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Reply, Infallible> {
        let version = request.version();
        self.has_asked.store(true, Ordering::Relaxed);
        self.lacks_chunks.store(version == Version::HTTP_10, Ordering::Relaxed);
        let mut reply = self.gateway.handle(request, &self.endpoint).await;
        let connections = &self.gateway.connections;
        let should_close = connections.closing.is_cancelled() || connections.room.available_permits() == 0;
        if should_close && version != Version::HTTP_2 {
            reply.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(reply)
    }

    /// Ends when the gateway stops, or others wait to connect.
    async fn should_close(&self) {
        let connections = &self.gateway.connections;
        tokio::select! {
            () = connections.closing.cancelled() => {}
            () = connections.crowded.notified() => sleep(CROWDED_IDLE_FOR).await,
        }
        if !self.has_asked.load(Ordering::Relaxed) {
            // Its first request is most likely on the way.
            sleep(CROWDED_IDLE_FOR * if connections.closing.is_cancelled() { 1 } else { 5 } / 2).await;
        }
    }

    /// Gives whether it ended in good order.
    async fn run(&self, mut connection: Pin<&mut impl GracefulConnection>) -> bool {
        let serving = async {
            tokio::select! {
                biased;
                ending = &mut connection => return ending.is_ok(),
                () = self.should_close() => {}
            }
            connection.as_mut().graceful_shutdown();
            connection.await.is_ok()
        };
        let cut_off = async {
            self.gateway.connections.cut_off.cancelled().await;
            sleep(CUT_OFF_GRACE).await;
        };
        tokio::select! {
            biased;
            is_whole = serving => is_whole,
            () = cut_off => false,
        }
    }
}

/// Runs the streams of HTTP/2, so that a stop waits for them too.
#[derive(Clone)]
struct Streams(TaskTracker);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Streams {
    fn execute(&self, stream: F) {
        self.0.spawn(stream);
    }
}

async fn serve_connection(
    gateway: Arc<Gateway>,
    stream: TcpStream,
    endpoint: Arc<Endpoint>,
    _room: OwnedSemaphorePermit,
) {
    let shared =
        Arc::new(Connection { gateway, endpoint, has_asked: false.into(), lacks_chunks: false.into() });
    let opening = timeout(IDLE_FOR, Box::pin(tls::open(stream, shared.endpoint.certificate.as_ref())));
    let opened = tokio::select! {
        biased;
        opened = opening => opened,
        () = shared.should_close() => return,
    };
    let Ok(Ok((stream, is_http2))) = opened else { return };
    let mut stream = TimeoutStream::new(stream);
    // A batch that is suspended will want its paid replies.
    stream.set_write_timeout(shared.endpoint.batch.is_none().then_some(LONGEST_STALL));
    let io = TokioIo::new(Box::pin(stream));
    let for_service = shared.clone();
    let service = service_fn(move |request| Box::pin(for_service.clone().answer(request)));
    if is_http2 {
        let mut builder = http2::Builder::new(Streams(shared.gateway.connections.open.clone()));
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE_FOR)
            .keep_alive_timeout(LONGEST_STALL)
            .auto_date_header(false);
        builder.max_concurrent_streams(MOST_STREAMS).max_header_list_size(LARGEST_HEAD as u32);
        builder.initial_connection_window_size(CONNECTION_WINDOW).initial_stream_window_size(STREAM_WINDOW);
        shared.run(Box::pin(builder.serve_connection(io, service)).as_mut()).await;
        return;
    }
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_FOR).auto_date_header(false);
    builder.max_header_size(LARGEST_HEAD).max_buf_size(LARGEST_HEAD);
    let mut connection = builder.serve_connection(io, service);
    let is_whole = shared.run(Pin::new(&mut connection)).await;
    // In HTTP/1.0, which reverse proxies still speak, only a reset tells a cut stream from a whole one.
    if !is_whole
        && shared.lacks_chunks.load(Ordering::Relaxed)
        && let Either::Left(socket) = connection.into_parts().io.inner().get_ref()
    {
        _ = socket.set_zero_linger();
    }
}
