//! What a command and its gateway say to each other, as lines of JSON.

use std::{net::SocketAddr, time::Duration};

use paceline_core::Priority;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};

use crate::{fleet::FleetId, proxy::BatchSettings};

/// Of what follows a welcome to a command that joins.
pub const VERSION: u32 = 1;
pub const ANSWER_WITHIN: Duration = Duration::from_secs(5);
/// For a line from a side that has not proved itself yet.
pub const LONGEST_GREETING: u64 = 64 << 10;
pub const LONGEST_LINE: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct Contact {
    pub control: SocketAddr,
    pub visitor_token: [u8; 32],
    pub host_token: [u8; 32],
}

/// How a command's calls are to be treated.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SessionOptions {
    /// These four are for the calls that do not set their own.
    pub priority: Option<Priority>,
    pub tenant: Option<String>,
    pub deadline: Option<Duration>,
    pub auto_cache: Option<bool>,
    /// An address of the command's own that leads to the gateway.
    pub alias: Option<SocketAddr>,
    pub batch: Option<BatchSettings>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hello {
    pub token: [u8; 32],
    /// `None` only asks who is there.
    pub join: Option<SessionOptions>,
    /// For a snapshot after the welcome.
    pub wants_status: bool,
    /// Asks a background gateway to make way for `serve`.
    pub wants_place: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub token: [u8; 32],
    pub upstream: String,
    /// The new session's address or, for one who only asks, all that lead to the gateway.
    pub addresses: Vec<SocketAddr>,
    pub fleet: Option<FleetId>,
    #[serde(default)]
    pub is_degraded: bool,
    #[serde(default)]
    pub is_background: bool,
    #[serde(default)]
    pub holds_key: bool,
    #[serde(default)]
    pub version: u32,
}

/// Takes back those of a batch's calls that are not at the API, now or when they are next refused.
#[derive(Serialize, Deserialize)]
pub struct Withdrawal(pub Vec<u64>);

pub struct Channel {
    stream: BufReader<TcpStream>,
    /// What has come of a line whose reading was cancelled.
    line: Vec<u8>,
}

impl Channel {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream: BufReader::new(stream), line: Vec::new() }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Option<()> {
        self.stream.write_all(format!("{}\n", serde_json::to_string(message).ok()?).as_bytes()).await.ok()
    }

    pub async fn end_sending(&mut self) {
        _ = self.stream.shutdown().await;
    }

    /// Waits without a limit, and is safe to cancel. `None` once the other side has gone.
    pub async fn next<T: DeserializeOwned>(&mut self, longest: u64) -> Option<T> {
        (&mut self.stream).take(longest).read_until(b'\n', &mut self.line).await.ok()?;
        serde_json::from_slice(&std::mem::take(&mut self.line)).ok()
    }

    pub async fn answer<T: DeserializeOwned>(&mut self, longest: u64) -> Option<T> {
        timeout(ANSWER_WITHIN, self.next(longest)).await.ok()?
    }
}

/// In constant time.
pub fn is_same(a: [u8; 32], b: [u8; 32]) -> bool {
    blake3::Hash::from(a) == blake3::Hash::from(b)
}
