//! Keeps a short line of calls waiting in the gateway, which lets them go as the limits allow. So the number
//! in flight finds its own level, and memory does not grow with the file.

use std::{
    collections::HashMap,
    future::ready,
    io::{self, ErrorKind},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Result;
use tokio::{
    task::JoinSet,
    time::{MissedTickBehavior, interval},
};

use super::{
    caller::{Caller, Ending},
    input::{Input, Job, Reader},
    progress::Progress,
    results::Results,
    summary::{Stop, Summary},
};
use crate::{
    commands::stop_signals,
    gateway::{Move, raise_descriptor_limit},
    sessions::Following,
    state::State,
};

/// For each pool. It is over a second of the largest published limit, and lets the gateway see past calls
/// that wait for a cache entry.
const MOST_WAITING: Load = Load { calls: 256, bytes: 8 << 20 };
/// Waiting and in flight together. The largest published output limit keeps about 1,000 calls running.
const MOST_OPEN: Load = Load { calls: 4_096, bytes: 128 << 20 };
/// With `--emulate`, both ends of both of a call's connections are in this process.
const DESCRIPTORS_PER_CALL: u64 = 4;
const SPARE_DESCRIPTORS: u64 = 128;
const LINES_PER_TURN: usize = 32;

#[derive(Clone, Copy, Default)]
struct Load {
    calls: usize,
    bytes: usize,
}

impl Load {
    fn add(&mut self, bytes: usize) {
        *self = Self { calls: self.calls + 1, bytes: self.bytes + bytes };
    }

    fn remove(&mut self, bytes: usize) {
        *self = Self { calls: self.calls - 1, bytes: self.bytes - bytes };
    }

    fn is_under(self, most: Self) -> bool {
        self.calls < most.calls && self.bytes < most.bytes
    }
}

struct Lane<'a> {
    reader: Reader<'a>,
    waiting: Load,
}

/// A call that has not ended.
struct Call {
    row: usize,
    id: String,
    lane: usize,
    bytes: usize,
    is_sent: bool,
}

pub struct Run<'a> {
    input: &'a Input,
    results: &'a mut Results,
    summary: &'a mut Summary,
    caller: Arc<Caller>,
    gateway: Following,
    lanes: Vec<Lane<'a>>,
    /// By line.
    calls: HashMap<u64, Call>,
    tasks: JoinSet<(u64, (Ending, u32))>,
    open: Load,
    most_open: Load,
    in_flight: usize,
    /// Calls that were sent and then left without a result.
    dropped: usize,
    /// Results that have been paid for are held until the disk has room.
    awaits_room: bool,
    progress: Progress,
}

impl<'a> Run<'a> {
    pub fn new(
        input: &'a Input,
        results: &'a mut Results,
        summary: &'a mut Summary,
        caller: Caller,
        gateway: Following,
    ) -> Result<Self> {
        let readers = input.readers(|row| !results.has_result(row))?;
        let room = raise_descriptor_limit().saturating_sub(SPARE_DESCRIPTORS) / DESCRIPTORS_PER_CALL;
        caller.is_proven.store(results.succeeded > 0, Relaxed);
        Ok(Self {
            input,
            progress: Progress::new(input.count(), results.left())?,
            results,
            summary,
            caller: Arc::new(caller),
            gateway,
            lanes: readers.into_iter().map(|reader| Lane { reader, waiting: Load::default() }).collect(),
            calls: HashMap::new(),
            tasks: JoinSet::new(),
            open: Load::default(),
            most_open: Load { calls: room.clamp(1, MOST_OPEN.calls as u64) as usize, ..MOST_OPEN },
            in_flight: 0,
            dropped: 0,
            awaits_room: false,
        })
    }

    pub async fn finish(mut self, state: State) -> Result<()> {
        let (mut signal, mut signals) = (stop_signals()?, 0);
        let (mut second, mut is_linked) = (interval(Duration::from_secs(1)), true);
        second.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.progress.watch(state, self.input.pools.clone());
        while signals < 2 && (!self.calls.is_empty() || self.lane_with_room().is_some() || self.awaits_room) {
            let has_room = self.lane_with_room().is_some();
            tokio::select! {
                biased;
                () = signal() => {
                    signals += 1;
                    self.stop(Stop::new("signal", "")).await;
                }
                _ = second.tick() => {
                    let kept = self.results.flush().and_then(|()| self.results.sync());
                    self.on_write(kept).await;
                    self.progress.show(self.results, self.in_flight, self.summary.output_tokens);
                }
                news = self.gateway.next(), if is_linked => match news {
                    Some(Move::Sent(line)) => self.mark(line, true),
                    Some(Move::Refused(line)) => self.mark(line, false),
                    None => {
                        is_linked = false;
                        self.stop(Stop::gateway_gone()).await;
                    }
                },
                Some(ended) = self.tasks.join_next() => {
                    let (line, (ending, retries)) = ended?;
                    self.summary.retries += u64::from(retries);
                    self.on_end(line, ending).await;
                }
                () = ready(()), if has_room => {
                    if let Err(error) = self.feed() {
                        self.stop(Stop::new("input_changed", &format!("{error:#}"))).await;
                    }
                }
            }
            self.results.note_in_flight(self.in_flight + self.dropped);
        }
        self.tasks.shutdown().await;
        let kept = self.results.flush().and_then(|()| self.results.sync());
        self.on_write(kept).await;
        self.summary.to_send_again = self.in_flight + self.dropped + self.results.unwritten();
        self.gateway.close().await;
        Ok(())
    }

    /// The one with the shortest line.
    fn lane_with_room(&self) -> Option<usize> {
        if self.summary.stopped.is_some() || !self.open.is_under(self.most_open) {
            return None;
        }
        // With few descriptors, one pool's line must not take them all.
        let share = (self.most_open.calls / (2 * self.lanes.len())).clamp(1, MOST_WAITING.calls);
        let most = Load { calls: share, ..MOST_WAITING };
        let lanes = self.lanes.iter().enumerate();
        let lanes = lanes.filter(|(_, lane)| !lane.reader.is_done() && lane.waiting.is_under(most));
        lanes.min_by_key(|(_, lane)| lane.waiting.calls).map(|(index, _)| index)
    }

    fn feed(&mut self) -> Result<()> {
        for _ in 0..LINES_PER_TURN {
            let Some(lane) = self.lane_with_room() else { break };
            let Some(Job { row, line, id, body }) = self.lanes[lane].reader.step()? else { continue };
            self.open.add(body.len());
            self.lanes[lane].waiting.add(body.len());
            self.calls.insert(line, Call { row, id, lane, bytes: body.len(), is_sent: false });
            let caller = self.caller.clone();
            self.tasks.spawn(async move { (line, caller.call(line, body).await) });
        }
        Ok(())
    }

    /// News may come after its call has ended.
    fn mark(&mut self, line: u64, is_sent: bool) {
        let Some(call) = self.calls.get_mut(&line).filter(|call| call.is_sent != is_sent) else { return };
        let waiting = &mut self.lanes[call.lane].waiting;
        call.is_sent = is_sent;
        if is_sent {
            waiting.remove(call.bytes);
            self.in_flight += 1;
        } else {
            waiting.add(call.bytes);
            self.in_flight -= 1;
        }
    }

    async fn on_end(&mut self, line: u64, ending: Ending) {
        let was_sent = self.calls[&line].is_sent;
        self.mark(line, false);
        let Some(Call { row, id, lane, bytes, .. }) = self.calls.remove(&line) else { return };
        self.lanes[lane].waiting.remove(bytes);
        self.open.remove(bytes);
        let outcome = match ending {
            Ending::Succeeded { message, has_unapplied_deltas } => {
                self.caller.is_proven.store(true, Relaxed);
                self.summary.count(&message, has_unapplied_deltas);
                Ok(message)
            }
            Ending::Errored { error, is_exhausted } => {
                self.summary.exhausted += u64::from(is_exhausted);
                self.progress.report_error(line, &id, &error);
                Err(error)
            }
            Ending::Stopped(stop) => return self.stop(stop).await,
            Ending::Withdrawn => return self.dropped += usize::from(was_sent),
        };
        let written = self.results.add(row, &id, outcome);
        self.on_write(written).await;
    }

    async fn on_write(&mut self, written: io::Result<()>) {
        let is_full =
            |error: &io::Error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        let awaits_room = self.results.unwritten() > 0 && written.as_ref().is_err_and(is_full);
        if let Err(error) = written {
            self.stop(Stop::new("cannot_write", &format!("{}: {error}", self.results.name))).await;
        }
        if awaits_room && !self.awaits_room {
            self.progress.say("holding finished results until the disk has room; Ctrl-C twice gives them up");
        }
        self.awaits_room = awaits_room;
    }

    /// Takes back the calls that wait, and lets those in flight finish. The first reason stands.
    async fn stop(&mut self, stop: Stop) {
        if self.summary.stopped.is_none() {
            self.caller.stop.cancel();
            self.gateway.withdraw().await;
            self.progress.say(&format!(
                "stopping: {stop}. Calls in flight will finish, unless you press Ctrl-C twice in all"
            ));
            self.summary.stopped = Some(stop);
        }
    }
}
