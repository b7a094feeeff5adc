//! The log in Redis or Valkey. `exchange.lua` describes the stored layout.

use std::{
    future::pending,
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use paceline_core::{Bounds, Cursor, Page};
use redis::{ErrorKind, RedisError, Script, ScriptInvocation, ServerErrorKind};
use tokio::{sync::watch, time::timeout};

use super::{StoreError, address::Address, link::Link};

/// Connecting included. Calls wait for the store, so a slow one is treated as absent.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
const LAYOUT: u64 = 1;

static EXCHANGE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("exchange.lua")));

/// Epoch, milliseconds, sequence, has more, has gap, and the entries with their ages in microseconds.
type Reply = (u64, u64, u64, bool, bool, Vec<(u64, Bytes)>);

pub struct Remote {
    pub address: Address,
    meta: String,
    log: String,
    /// Present while the last exchange succeeded.
    link: watch::Sender<Option<Arc<Link>>>,
}

impl Remote {
    pub fn new(url: &str, prefix: &str) -> Result<Self, StoreError> {
        let address = Address::parse(url).map_err(StoreError::MalformedUrl)?;
        let is_allowed = |c: char| c.is_ascii_graphic() && !"{}".contains(c);
        if !(1..=100).contains(&prefix.len()) || !prefix.chars().all(is_allowed) {
            return Err(StoreError::MalformedPrefix);
        }
        // The braces put both keys in one of a cluster's slots.
        let meta = format!("{{{prefix}}}:meta");
        let log = format!("{{{prefix}}}:log");
        Ok(Self { address, meta, log, link: watch::Sender::new(None) })
    }

    pub async fn exchange(
        &self,
        bounds: Bounds,
        agreement: u64,
        cursor: Cursor,
        entry: &[u8],
    ) -> Result<Page<Bytes>, StoreError> {
        let mut call = EXCHANGE.key(&self.meta);
        call.key(&self.log)
            .arg((LAYOUT, agreement, cursor.epoch, cursor.ms, cursor.sequence))
            .arg((bounds.age.as_millis() as u64, bounds.entries, bounds.page))
            .arg(entry);
        let reply = match timeout(ANSWER_WITHIN, self.run(&call)).await {
            Ok(reply) => reply,
            Err(_) => {
                let hint = if self.address.is_tls { " (does that port speak TLS?)" } else { "" };
                Err(StoreError::Unavailable(format!("no answer within {ANSWER_WITHIN:?}{hint}")))
            }
        };
        let (epoch, ms, sequence, has_more, has_gap, entries) =
            reply.inspect_err(|_| drop(self.link.send_replace(None)))?;
        let entries = entries.into_iter().map(|(age, entry)| (Duration::from_micros(age), entry)).collect();
        Ok(Page { entries, cursor: Cursor { epoch, ms, sequence }, has_more, has_gap })
    }

    async fn run(&self, call: &ScriptInvocation<'_>) -> Result<Reply, StoreError> {
        let kept = self.link.borrow().clone();
        let mut link = match kept {
            Some(link) => link,
            None => {
                let mut link = Link::open(&self.address).await?;
                // This also learns of a missing password, which for a command with as many arguments
                // as ours is reported as a protocol error.
                EXCHANGE.load_async(&mut link.connection).await?;
                Arc::new(link)
            }
        };
        let mut reply = call.invoke_async(&mut link.connection.clone()).await;
        // MOVED means that nothing ran, and names the cluster's node that holds the keys.
        if let Err(error) = &reply
            && error.kind() == ErrorKind::Server(ServerErrorKind::Moved)
            && let Some((node, _slot)) = error.redirect_node()
        {
            let followed = link.follow(&self.address, node).await.map_err(|error| match error.into() {
                StoreError::Untrusted(why) if why.contains("not valid for name") => {
                    StoreError::RedirectNotInCertificate(node.into())
                }
                other => other,
            });
            link = Arc::new(followed?);
            reply = call.invoke_async(&mut link.connection.clone()).await;
        }
        reply.inspect(|_| drop(self.link.send_replace(Some(link)))).map_err(explain)
    }

    pub async fn news(&self, cursor: Cursor) {
        let link = self.link.subscribe().wait_for(Option::is_some).await.ok().and_then(|link| link.clone());
        match link {
            Some(link) => link.news(&self.log, cursor).await,
            None => pending().await,
        }
    }
}

/// Reads the script's own refusals.
fn explain(error: RedisError) -> StoreError {
    let mut words = error.detail().unwrap_or_default().split(' ');
    match (error.code(), words.next(), words.next()) {
        (Some("NEWERLAYOUT"), Some(stored), _) => {
            StoreError::NewerLayout { stored: stored.parse().unwrap_or(u64::MAX), known: LAYOUT }
        }
        (Some("DISAGREEMENT"), ..) => StoreError::Disagreement,
        (Some("FOREIGNKEY"), Some(key), Some(kind)) => {
            StoreError::WrongType { key: key.into(), kind: kind.into() }
        }
        _ => error.into(),
    }
}
