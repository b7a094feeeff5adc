//! The connections to the one server that holds the log: one for exchanges, and one that waits for news.
//!
//! The `redis` crate's cluster and reconnecting clients are of no use here, since they send a command
//! again when they cannot tell whether it ran.

use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, select_ok};
use paceline_core::Cursor;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo,
    RedisResult, TlsMode,
    aio::MultiplexedConnection,
    sentinel::{Sentinel, SentinelNodeConnectionInfo},
    streams::StreamReadReply,
};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::address::Address;

/// A wait is renewed this often, so that a connection that died silently is noticed.
const BLOCK_FOR: Duration = Duration::from_secs(5);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// A stream's id: milliseconds, then sequence.
type Id = (u64, u64);
/// Gives back its connection, if that still works, and the id of an entry, if one came.
type Wait = BoxFuture<'static, (Option<MultiplexedConnection>, Option<Id>)>;

pub struct Link {
    client: Client,
    pub connection: MultiplexedConnection,
    /// Outlives a cancelled `news`, since a blocked read can only be withdrawn by hanging up.
    wait: Mutex<Wait>,
}

impl Link {
    /// To the primary that the sentinels name, or else to the first host that answers.
    pub async fn open(address: &Address) -> RedisResult<Self> {
        let Some(sentinels) = &address.sentinels else {
            let attempts = address.hosts.iter().map(|(host, port)| Self::to(address, host, *port).boxed());
            return Ok(select_ok(attempts).await?.0);
        };
        let mut primary =
            SentinelNodeConnectionInfo::default().set_redis_connection_info(address.login.clone());
        if address.is_tls {
            primary = primary.set_tls_mode(TlsMode::Secure);
        }
        // Given all the sentinels, the crate would spend our whole second on a first one that is silent.
        let lookups = address.hosts.iter().map(|(host, port)| {
            async {
                let mut sentinel = Sentinel::build(vec![server(address, host, *port, &sentinels.login)?])?;
                sentinel.async_master_for(&sentinels.primary, Some(&primary)).await
            }
            .boxed()
        });
        let (client, _) = select_ok(lookups).await?;
        Self::with(client).await
    }

    /// To the node that a cluster's MOVED reply names. One that names no host means the same host.
    pub async fn follow(&self, address: &Address, node: &str) -> RedisResult<Self> {
        let here = self.client.get_connection_info().addr().to_string();
        let node = match here.rsplit_once(':') {
            Some((host, _)) if node.rfind(':') == Some(0) => format!("{host}{node}"),
            _ => node.to_owned(),
        };
        let (host, port) = node
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host.trim_matches(['[', ']']), port.parse().ok()?)))
            .ok_or((redis::ErrorKind::Parse, "a redirection names no port"))?;
        Self::to(address, host, port).await
    }

    async fn to(address: &Address, host: &str, port: u16) -> RedisResult<Self> {
        Self::with(Client::open(server(address, host, port, &address.login)?)?).await
    }

    async fn with(client: Client) -> RedisResult<Self> {
        let connection = connect(&client).await?;
        Ok(Self { client, connection, wait: Mutex::new(async { (None, None) }.boxed()) })
    }

    pub async fn news(&self, stream: &str, cursor: Cursor) {
        let after = (cursor.ms, cursor.sequence);
        let mut wait = self.wait.lock().await;
        loop {
            let (connection, seen) = wait.as_mut().await;
            if seen > Some(after) {
                *wait = async { (connection, None) }.boxed();
                return;
            }
            let read = read(self.client.clone(), connection, stream.to_owned(), after);
            *wait = async {
                if let Ok(Ok((connection, seen))) = timeout(2 * BLOCK_FOR, read).await {
                    return (Some(connection), seen);
                }
                sleep(REST_AFTER_FAILURE).await;
                (None, None)
            }
            .boxed();
        }
    }
}

async fn read(
    client: Client,
    connection: Option<MultiplexedConnection>,
    stream: String,
    (ms, sequence): Id,
) -> RedisResult<(MultiplexedConnection, Option<Id>)> {
    let mut connection = match connection {
        Some(connection) => connection,
        None => connect(&client).await?,
    };
    let reply: Option<StreamReadReply> = redis::cmd("XREAD")
        .arg(("COUNT", 1, "BLOCK", BLOCK_FOR.as_millis() as u64))
        .arg(("STREAMS", stream, format!("{ms}-{sequence}")))
        .query_async(&mut connection)
        .await?;
    let seen = reply.and_then(|reply| {
        let (ms, sequence) = reply.keys.first()?.ids.first()?.id.split_once('-')?;
        Some((ms.parse().ok()?, sequence.parse().ok()?))
    });
    Ok((connection, seen))
}

/// The callers bound the time. The handshake waits for a reply, so entries do not pile up in the
/// sockets of a frozen server.
async fn connect(client: &Client) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    client.get_multiplexed_async_connection_with_config(&config).await
}

fn server(
    address: &Address,
    host: &str,
    port: u16,
    login: &RedisConnectionInfo,
) -> RedisResult<ConnectionInfo> {
    let place = if address.is_tls {
        // The crate takes the process's provider, and panics if the build has two and none is chosen.
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        ConnectionAddr::TcpTls { host: host.into(), port, insecure: false, tls_params: None }
    } else {
        ConnectionAddr::Tcp(host.into(), port)
    };
    Ok(place.into_connection_info()?.set_redis_settings(login.clone()))
}
