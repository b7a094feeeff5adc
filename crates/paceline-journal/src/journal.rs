//! The gateway's handle. Nothing here fails or waits for the disk, save `open` and `flush` for a moment.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

use paceline_core::{Digest, Record};
use serde::{Deserialize, Serialize};

use crate::{CallIdentity, Failure, Retention, clock::since_1970, writer::Writer};

/// A second or more of the heaviest traffic.
const QUEUED_ENTRIES: usize = 65_536;
/// Beyond this many bytes of bodies in the queue, letters go without theirs.
const QUEUED_BODY_BYTES: usize = 256 << 20;
/// A disk that takes longer is stuck, and nobody waits for it.
pub const LONGEST_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    /// Attempts and letters, since the gateway started.
    pub written: u64,
    pub unwritten: u64,
    /// Why rows cannot be written now.
    pub problem: Option<String>,
    pub open_letters: u64,
}

pub(crate) enum Entry {
    Attempt(Box<Record>),
    Arrival(Arc<CallIdentity>),
    Success(Arc<CallIdentity>),
    Failure(Arc<CallIdentity>, Box<Failure>),
    /// Of a prompt.
    NoReturn(Digest),
    /// Dropped once all that came before it has been written or counted.
    Signal {
        _guard: Box<dyn Send>,
        checkpoint: bool,
    },
}

#[derive(Default)]
pub(crate) struct WriterState {
    pub health: Health,
    /// The prompts that have a letter, and for a moment some that no longer do.
    pub prompts: HashSet<Digest>,
    pub queued_body_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Shared {
    pub path: PathBuf,
    state: Mutex<WriterState>,
}

impl Shared {
    pub fn state(&self) -> MutexGuard<'_, WriterState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Logs it unless it is known.
    pub fn report(&self, problem: String) {
        if self.state().health.problem.replace(problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!("{problem}. Traffic goes on, and the rows that are not written are counted");
        }
    }
}

/// The default is a journal that is turned off.
#[derive(Clone, Default)]
pub struct Journal {
    queue: Option<SyncSender<Entry>>,
    shared: Arc<Shared>,
    /// Added to this run's call numbers, to set them apart from other runs'.
    first_call: u64,
}

impl Journal {
    /// Whatever is wrong with the file shows in the log and in [`Journal::health`].
    pub fn open(path: &Path, retention: Retention) -> Self {
        let shared = Arc::new(Shared { path: path.to_owned(), ..Shared::default() });
        let (queue, entries) = mpsc::sync_channel(QUEUED_ENTRIES);
        let writer = Writer::new(shared.clone(), retention);
        if let Err(error) = thread::Builder::new().name("journal".into()).spawn(move || writer.run(&entries))
        {
            shared.report(format!("the journal's writer did not start: {error}"));
        }
        let journal =
            Self { queue: Some(queue), shared, first_call: (since_1970().as_micros() as u64) << 10 };
        // The first call may be the replay of a letter, so those should be known by then.
        journal.wait(false);
        journal
    }

    pub fn is_on(&self) -> bool {
        self.queue.is_some()
    }

    /// Empty if it is turned off.
    pub fn path(&self) -> &Path {
        &self.shared.path
    }

    pub fn health(&self) -> Health {
        self.shared.state().health.clone()
    }

    pub fn record(&self, mut record: Record) {
        record.call = record.call.wrapping_add(self.first_call);
        self.send(Entry::Attempt(Box::new(record)));
    }

    /// If not, an arrival with this prompt need be reported only if it fails.
    pub fn may_have_letter(&self, prompt: Digest) -> bool {
        self.shared.state().prompts.contains(&prompt)
    }

    pub fn on_arrival(&self, identity: Arc<CallIdentity>) {
        self.send(Entry::Arrival(identity));
    }

    pub fn on_success(&self, identity: Arc<CallIdentity>) {
        self.send(Entry::Success(identity));
    }

    pub fn on_failure(&self, identity: Arc<CallIdentity>, mut failure: Failure) {
        let mut state = self.shared.state();
        failure.body.take_if(|body| state.queued_body_bytes + body.len() > QUEUED_BODY_BYTES);
        let bytes = failure.body.as_ref().map_or(0, String::len);
        state.queued_body_bytes += bytes;
        drop(state);
        if !self.send(Entry::Failure(identity, Box::new(failure))) {
            self.shared.state().queued_body_bytes -= bytes;
        }
    }

    /// The calls with this prompt that were turned away are no longer expected back.
    pub fn open_letters(&self, prompt: Digest) {
        self.send(Entry::NoReturn(prompt));
    }

    /// Drops `guard`, such as a channel's sender, once all that came before is committed or counted as
    /// unwritten, or at once if the queue is full. With a stuck disk that may be never.
    pub fn drop_when_written(&self, guard: impl Send + 'static) {
        _ = self
            .queue
            .as_ref()
            .map(|queue| queue.try_send(Entry::Signal { _guard: Box::new(guard), checkpoint: false }));
    }

    /// Blocks until all that came before is in the file itself, or for [`LONGEST_WAIT`], which gives false.
    pub fn flush(&self) -> bool {
        self.wait(true)
    }

    fn wait(&self, checkpoint: bool) -> bool {
        let Some(queue) = &self.queue else { return true };
        let began = Instant::now();
        let (guard, done) = mpsc::channel::<()>();
        let mut signal = Entry::Signal { _guard: Box::new(guard), checkpoint };
        while let Err(mpsc::TrySendError::Full(returned)) = queue.try_send(signal) {
            if began.elapsed() > LONGEST_WAIT {
                return false;
            }
            signal = returned;
            thread::sleep(Duration::from_millis(1));
        }
        done.recv_timeout(LONGEST_WAIT.saturating_sub(began.elapsed()))
            != Err(mpsc::RecvTimeoutError::Timeout)
    }

    fn send(&self, entry: Entry) -> bool {
        let Some(queue) = &self.queue else { return false };
        let is_queued = queue.try_send(entry).is_ok();
        if !is_queued {
            let health = &mut self.shared.state().health;
            health.unwritten += 1;
            let is_news = health.problem.is_none();
            let problem = health.problem.get_or_insert_with(|| "the journal's disk does not keep up".into());
            if is_news {
                tracing::warn!("{problem}. Traffic goes on, and the rows that are not written are counted");
            }
        }
        is_queued
    }
}
