//! The gateway's side.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use paceline_core::Digest;
use paceline_governor::{AutoCache, Controls, Options};
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::protocol::{
    ANSWER_WITHIN, Channel, Contact, Hello, LONGEST_GREETING, LONGEST_LINE, SessionOptions, VERSION, Welcome,
    Withdrawal, is_same,
};
use crate::{
    admin::Monitor,
    fleet::FleetId,
    net::{accept, bind_loopback},
    proxy::{BatchTracker, CallEnding, Endpoint, Event, Gateway, Origin},
    state::{Writer, random_bytes},
};

/// How long a background gateway waits for the command that started it.
const FIRST_USER_WITHIN: Duration = Duration::from_secs(10);

pub struct Host {
    gateway: Arc<Gateway>,
    monitor: Arc<Monitor>,
    upstream: Origin,
    fleet: Option<FleetId>,
    contact: Contact,
    is_background: bool,
    /// `None` once a background gateway has decided to leave.
    addresses: watch::Sender<Option<BTreeSet<SocketAddr>>>,
    ends_when_unused: AtomicBool,
    /// It closes with this process, so that the command does not end while the state is still being written.
    last_command: OnceLock<Channel>,
    sessions: TaskTracker,
    ending: CancellationToken,
}

impl Host {
    /// A background gateway has no `address`.
    pub fn open(
        gateway: Arc<Gateway>,
        monitor: Arc<Monitor>,
        upstream: Origin,
        fleet: Option<FleetId>,
        address: Option<SocketAddr>,
        writer: &Writer,
    ) -> Result<Arc<Self>> {
        let (listener, control) = bind_loopback()?;
        let contact = Contact { control, visitor_token: random_bytes()?, host_token: random_bytes()? };
        writer.publish(&contact)?;
        let host = Arc::new(Self {
            gateway,
            monitor,
            upstream,
            fleet,
            contact,
            is_background: address.is_none(),
            addresses: watch::Sender::new(Some(address.into_iter().collect())),
            ends_when_unused: AtomicBool::new(false),
            last_command: OnceLock::new(),
            sessions: TaskTracker::new(),
            ending: CancellationToken::new(),
        });
        let greeter = host.clone();
        tokio::spawn(async move {
            loop {
                tokio::spawn(greeter.clone().receive(Channel::new(accept(&listener).await)));
            }
        });
        Ok(host)
    }

    /// Ends when the last command has left or `serve` wants its place, and takes no new command after that.
    pub async fn until_unused(&self) {
        self.ends_when_unused.store(true, Ordering::Relaxed);
        let mut changes = self.addresses.subscribe();
        _ = timeout(FIRST_USER_WITHIN, changes.changed()).await;
        while changes.borrow_and_update().as_ref().is_some_and(|open| !open.is_empty()) {
            _ = changes.changed().await;
        }
        self.addresses.send_replace(None);
    }

    /// Ends when every command has heard the last of its calls.
    pub async fn close(&self) {
        self.ending.cancel();
        self.sessions.close();
        _ = timeout(ANSWER_WITHIN, self.sessions.wait()).await;
    }

    async fn receive(self: Arc<Self>, mut channel: Channel) -> Option<()> {
        let hello: Hello = channel.answer(LONGEST_GREETING).await?;
        if !is_same(hello.token, self.contact.visitor_token) {
            return None;
        }
        if let Some(options) = hello.join {
            return self.sessions.track_future(self.serve_command(channel, options)).await;
        }
        let addresses = self.addresses.borrow().iter().flatten().copied().collect();
        channel.send(&self.welcome(addresses)).await?;
        if hello.wants_place && self.is_background {
            self.addresses.send_replace(None);
        }
        channel.send(&hello.wants_status.then(|| self.monitor.snapshot())?).await
    }

    fn welcome(&self, addresses: Vec<SocketAddr>) -> Welcome {
        Welcome {
            token: self.contact.host_token,
            upstream: self.upstream.name(),
            addresses,
            fleet: self.fleet.clone(),
            is_degraded: self.monitor.is_degraded(),
            is_background: self.is_background,
            holds_key: self.gateway.rules.load().held_key.is_some(),
            version: VERSION,
        }
    }

    async fn serve_command(&self, mut channel: Channel, options: SessionOptions) -> Option<()> {
        let (listener, address) = bind_loopback().ok()?;
        let SessionOptions { priority, tenant, deadline, auto_cache, alias, batch } = options;
        if self.gateway.connections.closing.is_cancelled() || self.addresses.borrow().is_none() {
            return None;
        }
        let public = alias.unwrap_or(address);
        self.addresses.send_modify(|open| open.iter_mut().for_each(|open| _ = open.insert(public)));
        let (sender, mut events) = mpsc::unbounded_channel();
        let auto_cache = auto_cache.map(|is_on| if is_on { AutoCache::On } else { AutoCache::Off });
        let defaults =
            Controls { options: Options { priority, tenant, deadline }, auto_cache, ..Controls::default() };
        let endpoint = Arc::new(Endpoint {
            defaults,
            events: Some(sender),
            batch: batch.map(BatchTracker::new),
            certificate: None,
        });
        let serving = tokio::spawn(self.gateway.clone().serve(listener, endpoint.clone()));
        channel.send(&self.welcome(vec![address])).await;
        let mut turned_away = TurnedAway::default();
        self.relay_events(&mut channel, &endpoint, &mut events, &mut turned_away).await;
        serving.abort();
        // Unless it is the gateway that leaves, nobody is there to come back.
        if !self.gateway.connections.closing.is_cancelled() {
            self.gateway.letters.expect_no_return(turned_away.0.into_keys());
        }
        self.gateway.letters.written().await;
        while let Ok(event) = events.try_recv() {
            channel.send(&event).await;
        }
        self.addresses.send_if_modified(|open| open.as_mut().is_some_and(|open| open.remove(&public)));
        let is_unused = self.addresses.borrow().as_ref().is_some_and(BTreeSet::is_empty);
        if is_unused && self.ends_when_unused.load(Ordering::Relaxed) {
            self.addresses.send_replace(None);
            _ = self.last_command.set(channel);
        }
        Some(())
    }

    /// Until the command leaves, or the gateway ends.
    async fn relay_events(
        &self,
        channel: &mut Channel,
        endpoint: &Endpoint,
        events: &mut mpsc::UnboundedReceiver<Event>,
        turned_away: &mut TurnedAway,
    ) -> Option<()> {
        let mut has_told_of_stop = false;
        loop {
            tokio::select! {
                biased;
                () = self.gateway.connections.closing.cancelled(), if !has_told_of_stop => {
                    has_told_of_stop = true;
                    channel.send(&Event::Stopping).await?;
                }
                withdrawal = channel.next(LONGEST_LINE) => {
                    let Withdrawal(calls) = withdrawal?;
                    endpoint.batch.as_ref()?.withdraw(calls);
                }
                Some(event) = events.recv() => {
                    turned_away.follow(&event);
                    channel.send(&event).await?;
                }
                () = self.ending.cancelled() => return None,
            }
        }
    }
}

/// A command's calls that were told to come back and have not yet, counted by request.
#[derive(Default)]
struct TurnedAway(HashMap<Digest, u32>);

impl TurnedAway {
    fn follow(&mut self, event: &Event) {
        match *event {
            Event::Ended { request, ending: CallEnding::TurnedAway { .. }, .. } => {
                *self.0.entry(request).or_default() += 1;
            }
            Event::Arrived { request, .. } => {
                if let Some(calls) = self.0.remove(&request).filter(|&calls| calls > 1) {
                    self.0.insert(request, calls - 1);
                }
            }
            _ => {}
        }
    }
}
