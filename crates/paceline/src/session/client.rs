//! A command's side.

use std::{net::SocketAddr, path::Path};

use tokio::{net::TcpStream, time::timeout};

use super::protocol::{
    ANSWER_WITHIN, Channel, Contact, Hello, LONGEST_GREETING, LONGEST_LINE, SessionOptions, VERSION, Welcome,
    Withdrawal, is_same,
};
use crate::{
    admin::Snapshot,
    fleet::FleetId,
    proxy::{Event, Origin},
    state::State,
};

async fn greet(state: &State, hello: Hello) -> Option<(Channel, Welcome)> {
    let contact: Contact = state.contact()?;
    let mut channel = Channel::new(TcpStream::connect(contact.control).await.ok()?);
    channel.send(&Hello { token: contact.visitor_token, ..hello }).await?;
    let welcome: Welcome = channel.answer(LONGEST_GREETING).await?;
    is_same(welcome.token, contact.host_token).then_some((channel, welcome))
}

/// The upstream of the running gateway that `url` points at, or else `url` itself.
pub async fn upstream_behind(root: &Path, url: Origin) -> Origin {
    for state in State::all(root) {
        let Some((_, welcome)) = greet(&state, Hello::default()).await else { continue };
        if welcome.addresses.iter().any(|&address| url.is_at(address)) {
            return Origin::parse(&welcome.upstream, "").unwrap_or(url);
        }
    }
    url
}

/// The running gateway's upstream, and how it stands. Asking does not keep it alive.
pub async fn ask_status(state: &State) -> Option<(String, Snapshot)> {
    let (mut channel, welcome) = greet(state, Hello { wants_status: true, ..Hello::default() }).await?;
    Some((welcome.upstream, channel.answer(LONGEST_LINE).await?))
}

/// Whether the running gateway is a background one, and so will make way. `None` if none answers.
pub async fn ask_to_yield(state: &State) -> Option<bool> {
    let (_, welcome) = greet(state, Hello { wants_place: true, ..Hello::default() }).await?;
    Some(welcome.is_background)
}

/// One command's use of a gateway. It ends when the command's process does, however that ends.
pub struct Session {
    channel: Channel,
    pub address: SocketAddr,
    pub fleet: Option<FleetId>,
    pub is_degraded: bool,
    pub holds_key: bool,
    pub is_same_version: bool,
}

impl Session {
    pub async fn open(state: &State, upstream: &Origin, options: &SessionOptions) -> Option<Self> {
        let (channel, welcome) =
            greet(state, Hello { join: Some(options.clone()), ..Hello::default() }).await?;
        let address = *welcome.addresses.first().filter(|_| welcome.upstream == upstream.name())?;
        let Welcome { fleet, is_degraded, holds_key, version, .. } = welcome;
        Some(Self { channel, address, fleet, is_degraded, holds_key, is_same_version: version == VERSION })
    }

    /// `None` once the gateway has gone. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Event> {
        self.channel.next(LONGEST_LINE).await
    }

    pub async fn withdraw(&mut self, calls: Vec<u64>) {
        self.channel.send(&Withdrawal(calls)).await;
    }

    /// Gives the last events. It ends when the journal has all of the session's calls or, if the gateway stayed
    /// only for this command, when that has ended.
    pub async fn close(mut self) -> Vec<Event> {
        self.channel.end_sending().await;
        let mut events = Vec::new();
        while let Ok(Some(event)) = timeout(ANSWER_WITHIN, self.next()).await {
            events.push(event);
        }
        events
    }
}
