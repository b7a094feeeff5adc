//! The command's address. It belongs to `exec`, so it outlives any gateway, and leads to whichever is running.

use std::{collections::HashMap, iter::repeat_n, net::SocketAddr, pin::pin, time::Duration};

use paceline_core::Digest;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::{mpsc::UnboundedSender, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    net::accept,
    proxy::{CallEnding, Effort, Event},
    session::{Joining, Session, SessionOptions},
};

/// A `serve` that restarts has settings that a gateway of our own would lack, so it is given this long.
const SUCCESSOR_WITHIN: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(50);

pub struct Forwarder<'a> {
    pub joining: &'a Joining<'a>,
    pub options: SessionOptions,
    pub events: UnboundedSender<Event>,
    /// Cancelled when the command has ended.
    pub done: CancellationToken,
}

impl Forwarder<'_> {
    /// Ends when the command has, and every gateway has told of its calls.
    pub async fn run(self, listener: TcpListener, first: Session) {
        let gateway = watch::Sender::new(None);
        let accepting = tokio::spawn(forward_all(listener, gateway.subscribe()));
        let mut hearing = JoinSet::new();
        let uses_token = first.holds_key;
        let mut next = Some(first);
        while let Some(session) = next {
            gateway.send_replace(Some(session.address));
            let is_over = CancellationToken::new();
            hearing.spawn(relay_events(session, self.events.clone(), is_over.clone(), self.done.clone()));
            is_over.cancelled().await;
            // Its port may soon be anybody's.
            gateway.send_replace(None);
            next = self.done.run_until_cancelled(self.rejoin(uses_token)).await;
        }
        accepting.abort();
        hearing.join_all().await;
    }

    /// A gateway that holds no key would send the command's token on to the API.
    async fn rejoin(&self, uses_token: bool) -> Session {
        let is_fit = |session: &Session| session.holds_key || !uses_token;
        let mut successor = pin!(async {
            loop {
                match self.joining.join_running(&self.options).await {
                    Ok(Some(session)) if is_fit(&session) => {
                        say!("paceline: the gateway was restarted; going on with the new one");
                        return session;
                    }
                    _ => sleep(LOOK_EVERY).await,
                }
            }
        });
        if let Ok(session) = timeout(SUCCESSOR_WITHIN, &mut successor).await {
            return session;
        }
        if (self.joining.has_key || !uses_token)
            && let Some(session) = Some(self.start_another().await).filter(is_fit)
        {
            return session;
        }
        say!("paceline: the gateway that holds the key has stopped; calls wait until it is back");
        successor.await
    }

    async fn start_another(&self) -> Session {
        say!("paceline: the gateway has stopped; starting another, with this command's settings");
        let mut last_error = String::new();
        loop {
            match self.joining.join(&self.options).await.map_err(|error| format!("{error:#}")) {
                Ok(session) => return session,
                Err(error) if error == last_error => {}
                Err(error) => {
                    say!("paceline: calls wait, since {error}");
                    last_error = error;
                }
            }
            sleep(SUCCESSOR_WITHIN).await;
        }
    }
}

/// Cancels `is_over` once the gateway takes no new calls. One that is stopping still tells how the others end.
async fn relay_events(
    mut session: Session,
    events: UnboundedSender<Event>,
    is_over: CancellationToken,
    done: CancellationToken,
) {
    let mut running = HashMap::<Digest, usize>::new();
    let mut pass_on = |event| {
        match event {
            Event::Arrived { request, .. } => *running.entry(request).or_default() += 1,
            Event::Ended { request, .. } => {
                let others = running.remove(&request).filter(|&calls| calls > 1);
                running.extend(others.map(|calls| (request, calls - 1)));
            }
            Event::Stopping => is_over.cancel(),
            _ => {}
        }
        _ = events.send(event);
    };
    while let Some(event) = done.run_until_cancelled(session.next()).await.flatten() {
        pass_on(event);
    }
    let has_died = !done.is_cancelled();
    is_over.cancel();
    session.close().await.into_iter().for_each(pass_on);
    let ending = if has_died { CallEnding::Cut } else { CallEnding::Abandoned };
    for request in running.into_iter().flat_map(|(request, calls)| repeat_n(request, calls)) {
        _ = events.send(Event::Ended { request, ending, effort: Effort::default() });
    }
}

async fn forward_all(listener: TcpListener, gateway: watch::Receiver<Option<SocketAddr>>) {
    loop {
        tokio::spawn(forward(accept(&listener).await, gateway.clone()));
    }
}

async fn forward(mut caller: TcpStream, mut gateway: watch::Receiver<Option<SocketAddr>>) -> Option<()> {
    let mut connection = loop {
        let address = (*gateway.wait_for(Option::is_some).await.ok()?)?;
        match TcpStream::connect(address).await {
            Ok(connection) => break connection,
            Err(_) => sleep(LOOK_EVERY).await,
        }
    };
    connection.set_nodelay(true).ok()?;
    if copy_bidirectional(&mut caller, &mut connection).await.is_err() {
        // A reply that was cut must not look whole.
        caller.set_zero_linger().ok()?;
    }
    Some(())
}
