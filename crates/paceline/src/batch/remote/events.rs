//! What the run of direct calls hears from Message Batches.

use std::collections::HashSet;

use paceline_claude::Bill;
use paceline_core::Tokens;
use tokio::sync::{mpsc, oneshot};

use crate::batch::summary::Stop;

pub enum RemoteEvent {
    Succeeded {
        row: usize,
        id: String,
        message: String,
        tokens: Tokens,
        bill: Option<Bill>,
        is_marked: bool,
    },
    Errored {
        row: usize,
        id: String,
        error: String,
    },
    /// Asks whether all results so far are on the disk.
    Keep(oneshot::Sender<bool>),
    SendDirectly(Vec<u32>),
    /// The number of requests that are at Message Batches.
    Submitted(usize),
    Say(String),
    Stop(Stop),
}

pub struct Events {
    run: mpsc::Sender<RemoteEvent>,
    said: HashSet<String>,
}

impl Events {
    pub fn new(run: mpsc::Sender<RemoteEvent>) -> Self {
        Self { run, said: HashSet::new() }
    }

    pub async fn send(&self, event: RemoteEvent) {
        _ = self.run.send(event).await;
    }

    pub async fn say(&self, text: String) {
        self.send(RemoteEvent::Say(text)).await;
    }

    pub async fn say_once(&mut self, text: String) {
        if self.said.insert(text.clone()) {
            self.say(text).await;
        }
    }

    /// Gives whether all results so far are on the disk.
    pub async fn keep_results(&self) -> bool {
        let (answer, is_kept) = oneshot::channel();
        self.send(RemoteEvent::Keep(answer)).await;
        is_kept.await == Ok(true)
    }
}
