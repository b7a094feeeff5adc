//! Keeps a short line of calls waiting in the gateway, which lets them go as the limits allow. So the number
//! in flight finds its own level, and memory does not grow with the file.

use std::{
    future::ready,
    io::{self, ErrorKind},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use paceline_claude::{Fault, read_bill};
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep},
};
use tokio_util::sync::CancellationToken;

use super::{
    backlog::{Backlog, Failed, Request, Span, Step, UNREACHABLE},
    caller::{Body, Caller, Ending},
    calls::{Call, Calls},
    context::Context,
    input::Job,
    lane::{Lane, Load},
    outage::OutageClock,
    progress::{Progress, message_of},
    reader::Reader,
    remote::RemoteEvent,
    results::Results,
    summary::{Stop, Summary},
};
use crate::{
    cli::stop_signals,
    net::raise_descriptor_limit,
    proxy::{Event, LARGEST_BODY, SendFailure},
    session::Session,
    state::State,
};

/// For each pool. It is over a second of the largest published limit, and lets the gateway see past calls
/// that wait for a cache entry.
const MOST_WAITING: Load = Load { calls: 256, bytes: 8 << 20 };
/// All that has been read and has no result. The largest published output limit keeps about 1,000 calls running.
const MOST_OPEN: Load = Load { calls: 4_096, bytes: LARGEST_BODY };
/// With `--emulate`, both ends of both of a call's connections are in this process.
const DESCRIPTORS_PER_CALL: u64 = 4;
const SPARE_DESCRIPTORS: u64 = 128;
const LINES_PER_TURN: usize = 32;

pub struct Run<'a> {
    context: Context<'a>,
    results: &'a mut Results,
    summary: &'a mut Summary,
    caller: Arc<Caller>,
    gateway: Session,
    lanes: Vec<Lane<'a>>,
    calls: Calls,
    tasks: JoinSet<(u64, Ending)>,
    pub stopping: CancellationToken,
    open: Load,
    most_open: Load,
    /// Calls that may have run, and were left without a result as the run stopped.
    dropped: usize,
    /// Results that have been paid for are held until the disk has room.
    awaits_room: bool,
    outage: OutageClock,
    progress: Progress,
}

impl<'a> Run<'a> {
    pub fn new(
        context: Context<'a>,
        results: &'a mut Results,
        summary: &'a mut Summary,
        caller: Caller,
        gateway: Session,
        outage: OutageClock,
    ) -> Result<Self> {
        let input = context.input;
        let readers: Result<Vec<_>> = input.pools.iter().map(|_| Reader::new(input)).collect();
        let room = raise_descriptor_limit().saturating_sub(SPARE_DESCRIPTORS) / DESCRIPTORS_PER_CALL;
        let has_only_errors = results.left() == results.retried;
        let lane = |reader| Lane { reader, backlog: Backlog::new(has_only_errors) };
        Ok(Self {
            context,
            progress: Progress::new(input.count(), results.left())?,
            results,
            summary,
            caller: Arc::new(caller),
            gateway,
            lanes: readers?.into_iter().map(lane).collect(),
            calls: Calls::new(input.pools.len()),
            tasks: JoinSet::new(),
            stopping: CancellationToken::new(),
            open: Load::default(),
            most_open: Load { calls: room.clamp(1, MOST_OPEN.calls as u64) as usize, ..MOST_OPEN },
            dropped: 0,
            awaits_room: false,
            outage,
        })
    }

    pub fn add(&mut self, rows: Vec<u32>) {
        for row in rows {
            self.lanes[self.context.input.lane_of(row as usize)].reader.extend([row]);
        }
    }

    /// Goes on for as long as there can be `remote_events` from Message Batches.
    pub async fn finish(
        mut self,
        state: State,
        mut remote_events: mpsc::Receiver<RemoteEvent>,
    ) -> Result<()> {
        let mut signal = stop_signals()?;
        let mut signals = 0;
        let mut second = interval(Duration::from_secs(1));
        let mut is_linked = true;
        second.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.progress.watch(state, self.context.input.pools.clone()).await;
        while signals < 2 && (self.has_work() || !(remote_events.is_closed() && remote_events.is_empty())) {
            let has_room = self.lane_with_room().is_some();
            tokio::select! {
                biased;
                () = signal() => {
                    signals += 1;
                    self.stop(Stop::new("signal", "")).await;
                }
                _ = second.tick() => self.on_tick().await,
                event = self.gateway.next(), if is_linked => {
                    is_linked = event.is_some();
                    self.on_event(event.unwrap_or(Event::Stopping)).await;
                }
                Some(ended) = self.tasks.join_next() => {
                    let (id, ending) = ended?;
                    self.on_end(id, ending).await;
                }
                next = remote_events.recv(), if !(remote_events.is_closed() && remote_events.is_empty()) => {
                    if let Some(next) = next {
                        self.on_remote_event(next).await;
                    }
                }
                () = ready(()), if has_room => self.feed().await,
            }
            self.work_off_backlogs().await;
            self.context.direct.borrow_mut().is_working = self.has_work() || !remote_events.is_empty();
            self.results.note_in_flight(self.calls.in_flight() + self.dropped);
        }
        self.tasks.shutdown().await;
        if let Some(failure) = self.standing_failure() {
            let message = format!(
                "each request was sent three times, and the last error was \"{}\"; if they always fail, \
                 --max-outage 0 writes them as errors",
                failure.message
            );
            self.summary.stopped.get_or_insert(Stop::new("outage", &message));
        }
        let kept = self.results.sync(self.context.input);
        self.on_write(kept).await;
        self.summary.to_send_again =
            self.calls.in_flight() + self.dropped + self.results.unwritten() + self.results.vanished;
        self.gateway.close().await;
        Ok(())
    }

    fn has_work(&self) -> bool {
        let has_requests = !self.stopping.is_cancelled() && self.lanes.iter().any(Lane::has_work);
        !self.calls.is_empty() || self.awaits_room || has_requests
    }

    fn can_read(&self, lane: &Lane) -> bool {
        let is_affordable = |row| self.context.limit.has_room_for(self.context.most_cost(row));
        lane.reader.next_row().is_some_and(is_affordable)
            && !self.stopping.is_cancelled()
            && self.open.is_under(self.most_open)
    }

    /// The one with the shortest line.
    fn lane_with_room(&self) -> Option<usize> {
        // With few descriptors, one pool's line must not take them all.
        let calls = (self.most_open.calls / (2 * self.lanes.len().max(1))).clamp(1, MOST_WAITING.calls);
        let has_room = |&index: &usize| {
            self.calls.waiting_in(index).is_under(Load { calls, ..MOST_WAITING })
                && !self.lanes[index].backlog.is_paused()
                && self.can_read(&self.lanes[index])
        };
        (0..self.lanes.len()).filter(has_room).min_by_key(|&index| self.calls.waiting_in(index).calls)
    }

    async fn feed(&mut self) {
        for _ in 0..LINES_PER_TURN {
            let Some(lane) = self.lane_with_room() else { break };
            self.read_and_send(lane).await;
        }
    }

    /// Reads one line. Gives whether that was a request to send.
    async fn read_and_send(&mut self, lane: usize) -> bool {
        match self.lanes[lane].reader.step() {
            Ok(Some(Job { row, line, id, body })) => {
                let body = Body::new(body);
                self.context.limit.reserve(self.context.most_cost(row));
                self.open.add(body.bytes.len());
                self.send(lane, Request { row, line, id, body, ..Request::default() });
                return true;
            }
            Ok(None) => {}
            Err(error) => self.stop(Stop::new("input_changed", &format!("{error:#}"))).await,
        }
        false
    }

    fn send(&mut self, lane: usize, mut request: Request) {
        let caller = self.caller.clone();
        let stopping = self.stopping.clone();
        let line = request.line;
        let earlier_calls = request.calls;
        let body = request.body.clone();
        let places = self.context.sharing.places(request.row);
        request.calls += 1;
        let id = self.calls.add(lane, request);
        self.tasks.spawn(async move {
            let ending = caller.call(id, line, earlier_calls, &places, body).await;
            if let Ending::Failed { fault: Fault::Postponed(wait), .. } = ending {
                stopping.run_until_cancelled(sleep(wait)).await;
            }
            (id, ending)
        });
    }

    async fn work_off_backlogs(&mut self) {
        if self.is_key_forbidden() {
            let reason = self.standing_failure().map(|failure| failure.message).unwrap_or_default();
            self.stop(Stop::new("bad_key", &reason)).await;
        }
        for index in 0..self.lanes.len() {
            while !self.stopping.is_cancelled() {
                let can_read = self.can_read(&self.lanes[index]);
                match self.lanes[index].backlog.next(Instant::now(), self.calls.has_none_in(index), can_read)
                {
                    Some(Step::Send(request)) => self.send(index, request),
                    Some(Step::SendUnread) => {
                        while self.can_read(&self.lanes[index]) && !self.read_and_send(index).await {}
                    }
                    Some(Step::WriteError(failed)) => self.write_error(failed).await,
                    None => break,
                }
            }
        }
        if self.is_out_of_money() {
            self.stop(self.context.limit.stop()).await;
        }
    }

    /// The next request could pass `--max-cost`, and nothing that is under way will make room for it.
    fn is_out_of_money(&self) -> bool {
        let is_waiting = |lane: &Lane| lane.reader.next_row().is_some();
        let can_go_on = |lane: &Lane| self.can_read(lane) || lane.backlog.has_work();
        // Requests that have used up their tries keep their reservations.
        let is_settled = self.context.limit.is_settled()
            || (self.open.calls > 0 && self.open.is_under(self.most_open) && self.summary.at_batches == 0);
        is_settled
            && self.calls.is_empty()
            && self.lanes.iter().any(is_waiting)
            && !self.lanes.iter().any(can_go_on)
    }

    /// Nothing has succeeded, and all that could be tried has had a 403.
    fn is_key_forbidden(&self) -> bool {
        let is_stuck =
            |lane: &Lane| lane.backlog.is_paused() || !(self.can_read(lane) || lane.backlog.has_untried());
        let mut faults =
            self.lanes.iter().flat_map(|lane| lane.backlog.in_doubt()).map(|failed| failed.fault).peekable();
        self.results.succeeded == 0
            && self.calls.is_empty()
            && self.lanes.iter().all(is_stuck)
            && faults.peek().is_some()
            && faults.all(|fault| fault == Fault::RequestOrAccount)
    }

    /// One that the gateway is waiting out, or that no success has explained yet.
    fn standing_failure(&self) -> Option<SendFailure> {
        let in_doubt = || self.lanes.iter().find_map(|lane| lane.backlog.in_doubt().next_back());
        let as_failure = |failed: &Failed| SendFailure {
            is_unreachable: failed.fault == UNREACHABLE,
            message: message_of(&failed.error),
        };
        self.calls.failure().or_else(|| in_doubt().map(as_failure))
    }

    async fn on_tick(&mut self) {
        let kept = self.results.sync(self.context.input);
        self.on_write(kept).await;
        self.progress.show(
            self.results,
            self.calls.in_flight(),
            self.lanes.iter().any(|lane| lane.backlog.is_paused()),
            self.summary,
        );
        let failure = self.standing_failure();
        if let Some(text) = self.outage.tick(failure.as_ref()) {
            self.progress.say(&text);
        }
        // A long reply may yet show that the upstream works.
        let is_hopeless = !self.calls.may_succeed();
        if let Some(stop) = failure.filter(|_| is_hopeless).and_then(|failure| self.outage.stop(&failure)) {
            self.stop(stop).await;
        }
    }

    async fn on_event(&mut self, event: Event) {
        match event {
            Event::Sent(id) => self.calls.on_sent(id),
            Event::NotRun { id, failure } => self.calls.on_not_run(id, failure),
            Event::Stopping => self.stop(Stop::gateway_gone()).await,
            Event::Arrived { .. } | Event::Ended { .. } | Event::Unpaced(_) | Event::Declined(_) => {}
        }
    }

    async fn on_end(&mut self, id: u64, ending: Ending) {
        let Some(Call { request, lane, last_sent, is_in_flight: was_in_flight, .. }) = self.calls.remove(id)
        else {
            return;
        };
        let span = Span { sent: last_sent, ended: Instant::now() };
        let is_postponed = matches!(ending, Ending::Failed { fault: Fault::Postponed(_), .. });
        self.summary.retries += u64::from(request.paid_failures > 0 && !is_postponed);
        match ending {
            Ending::Succeeded { message, has_unapplied_deltas } => {
                let (tokens, bill) = read_bill(message.as_bytes(), false, self.context.models);
                self.context.limit.spend(bill.map_or(self.context.most_cost(request.row), |bill| bill.cost));
                self.context.direct.borrow_mut().on_reply(
                    self.context.input,
                    request.row,
                    tokens,
                    span.ended - span.sent,
                );
                self.summary.count(tokens, bill, !self.context.sharing.places(request.row).is_empty());
                self.summary.with_unapplied_deltas += u64::from(has_unapplied_deltas);
                self.write(&request, Ok(message)).await;
                self.outage.on_success();
                self.on_success(lane, span);
            }
            Ending::Failed { fault, error, beginning } => {
                self.dropped +=
                    usize::from(was_in_flight && fault == Fault::Interrupted && self.stopping.is_cancelled());
                let may_have_run = fault == Fault::Interrupted || beginning.is_some();
                let mut cost = if may_have_run { self.context.most_cost(request.row) } else { 0.0 };
                if let Some(message) = beginning {
                    let (tokens, bill) = read_bill(message.as_bytes(), false, self.context.models);
                    self.summary.count(tokens, bill, false);
                    cost = bill.map_or(cost, |bill| bill.cost.max(cost));
                }
                self.context.limit.spend(cost);
                self.on_failure(lane, Failed { request, fault, error, span }).await;
                if !self.context.limit.has_room_for(0.0) {
                    self.stop(self.context.limit.stop()).await;
                }
            }
            Ending::GatewayGone => self.stop(Stop::gateway_gone()).await,
        }
    }

    async fn on_remote_event(&mut self, event: RemoteEvent) {
        let written = match event {
            // An earlier run has written it, and was killed before it could note that.
            RemoteEvent::Succeeded { row, .. } | RemoteEvent::Errored { row, .. }
                if self.results.has_result(row) =>
            {
                return;
            }
            RemoteEvent::Succeeded { row, id, message, tokens, bill, is_marked } => {
                self.context
                    .limit
                    .spend(bill.map_or(self.context.most_batch_cost(row as u32), |bill| bill.cost));
                self.summary.count(tokens, bill, is_marked);
                self.summary.via_batches += 1;
                self.results.add(row, &id, Ok(message))
            }
            RemoteEvent::Errored { row, id, error } => {
                self.progress.report_error(self.context.input.line_of(row), &id, &error);
                self.results.add(row, &id, Err(error))
            }
            RemoteEvent::Keep(answer) => {
                let kept = self.results.sync(self.context.input);
                _ = answer.send(kept.is_ok() && self.results.unwritten() == 0);
                kept
            }
            RemoteEvent::SendDirectly(rows) => return self.add(rows),
            RemoteEvent::Submitted(requests) => return self.summary.at_batches = requests,
            RemoteEvent::Say(text) => return self.progress.say(&text),
            RemoteEvent::Stop(stop) => return self.stop(stop).await,
        };
        self.on_write(written).await;
    }

    fn on_success(&mut self, lane: usize, span: Span) {
        for (index, other) in self.lanes.iter_mut().enumerate() {
            // A key that works in one pool is not forbidden as a whole.
            let is_forbidden =
                || other.backlog.in_doubt().next_back().is_some_and(|it| it.fault == Fault::RequestOrAccount);
            if index == lane || is_forbidden() {
                other.backlog.on_success(span);
            }
        }
    }

    async fn on_failure(&mut self, index: usize, failed: Failed) {
        let backlog = &mut self.lanes[index].backlog;
        let was_paused = backlog.is_paused();
        match failed.fault {
            Fault::Postponed(_) => backlog.put_back(failed.request),
            Fault::Account(cause) => self.stop(Stop::new(cause, &message_of(&failed.error))).await,
            Fault::Oversize
                if self.context.direct.borrow_mut().on_oversize(self.context.input, failed.request.row) =>
            {
                self.close(&failed.request)
            }
            Fault::Request | Fault::Oversize => self.write_error(failed).await,
            _ if self.stopping.is_cancelled() => {}
            _ if self.outage.is_off() => self.write_error(failed).await,
            _ => {
                let reason = message_of(&failed.error);
                if let Some(failed) = backlog.on_failure(failed) {
                    self.write_error(failed).await;
                } else if backlog.is_paused() && !was_paused {
                    let pool = &self.context.input.pools[index];
                    self.progress
                        .say(&format!("pausing {pool}, and trying a request now and then: {reason}"));
                    self.gateway.withdraw(self.calls.ids(|call| call.lane == index)).await;
                }
            }
        }
    }

    async fn write_error(&mut self, Failed { request, fault, error, .. }: Failed) {
        self.summary.exhausted += u64::from(matches!(fault, Fault::Upstream(_) | Fault::Interrupted));
        self.progress.report_error(request.line, &request.id, &error);
        self.write(&request, Err(error)).await;
    }

    fn close(&mut self, request: &Request) {
        self.open.remove(request.body.bytes.len());
        self.context.limit.release(self.context.most_cost(request.row));
    }

    async fn write(&mut self, request: &Request, outcome: Result<String, String>) {
        self.close(request);
        self.context.direct.borrow_mut().on_result(self.context.input, request.row, outcome.is_ok());
        let written = self.results.add(request.row, &request.id, outcome);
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
        if !self.stopping.is_cancelled() {
            self.stopping.cancel();
            self.gateway.withdraw(self.calls.ids(|_| true)).await;
            let running = if self.calls.in_flight() > 0 {
                ". Calls in flight will finish; Ctrl-C twice cuts them off"
            } else {
                ""
            };
            self.progress.say(&format!("stopping: {stop}{running}"));
            self.summary.stopped = Some(stop);
        }
    }
}
