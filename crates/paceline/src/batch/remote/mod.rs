//! Runs requests through Message Batches, beside the run of direct calls, to which it hands results and requests.
//!
//! A request is in one place at a time: the queue here, one submission, or the direct run.

mod api;
mod collecting;
pub mod deadline;
mod events;
mod failures;
mod oversize;
mod pauses;
mod searching;
mod steering;
mod submission;
pub mod submission_file;
mod submitting;

use std::{
    collections::{HashSet, VecDeque},
    time::{Duration, Instant, SystemTime},
};

pub use api::Api;
use api::RemoteError;
use collecting::{Collected, collect};
use deadline::{TimeEstimate, Work};
use events::Events;
pub use events::RemoteEvent;
use failures::{Failures, Next};
use paceline_journal::text::count;
use pauses::Pauses;
use searching::{Finding, Search};
use steering::{Steering, outlook};
use submission_file::SubmissionFile;
use submitting::Submitter;
use tokio::{sync::mpsc, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{context::Context, outage::UNKNOWN_UPSTREAM_PATIENCE, summary::Stop};
use crate::{session::ask_status, state::State};

const TURN: Duration = Duration::from_millis(250);
/// A submission that the API has read shows in its list within this time.
const LISTED_WITHIN: Duration = Duration::from_secs(15);
/// Of each pool's requests, `--by` sends this share directly first, to learn the limits and the replies' length.
const SAMPLE_PART: usize = 50;
const LARGEST_SAMPLE: usize = 8;

#[derive(Clone, Copy)]
pub struct Route {
    /// If not, it only sees earlier submissions to their end.
    pub submits: bool,
    pub by: Option<SystemTime>,
    pub try_first: usize,
    pub cancels: bool,
    pub longest_outage: Duration,
}

pub struct Remote<'a> {
    context: Context<'a>,
    route: Route,
    api: &'a Api,
    file: &'a mut SubmissionFile,
    gateway: State,
    events: Events,
    queue: VecDeque<u32>,
    /// Those that had no result when the run began.
    wanted: HashSet<u32>,
    failures: Failures,
    submitter: Submitter,
    steering: Option<Steering>,
    polls: Pauses,
    /// When the last submission was made, or else the run began.
    submitted_at: Instant,
    search: Search,
    failing_since: Option<Instant>,
}

impl<'a> Remote<'a> {
    /// `rows` are all that have no result.
    pub fn new(
        context: Context<'a>,
        route: Route,
        (api, file): (&'a Api, &'a mut SubmissionFile),
        gateway: State,
        run: mpsc::Sender<RemoteEvent>,
        rows: &[u32],
    ) -> Self {
        // The trial came before those submissions, and would now wait for the money that they hold.
        let route =
            Route { try_first: if file.submissions.is_empty() { route.try_first } else { 0 }, ..route };
        let submitted: HashSet<_> = file.submissions.iter().flat_map(|it| it.rows(context.input)).collect();
        let wanted: HashSet<_> = rows.iter().copied().collect();
        submitted.intersection(&wanted).for_each(|&row| context.limit.reserve(context.most_batch_cost(row)));
        Self {
            context,
            route,
            api,
            file,
            gateway,
            events: Events::new(run),
            queue: rows.iter().copied().filter(|row| !submitted.contains(row)).collect(),
            wanted,
            failures: Failures::default(),
            submitter: Submitter::new(),
            steering: route.by.filter(|_| !route.cancels).map(Steering::new),
            polls: Pauses::new(),
            submitted_at: Instant::now(),
            search: Search::default(),
            failing_since: None,
        }
    }

    /// Leaves its batches running when `stopping`.
    pub async fn finish(mut self, stopping: CancellationToken) {
        if let Err(stop) = self.work(&stopping).await {
            self.events.send(RemoteEvent::Stop(stop)).await;
        }
    }

    async fn work(&mut self, stopping: &CancellationToken) -> Result<(), Stop> {
        for id in self.file.submissions.iter().filter_map(|submission| submission.id.as_ref()) {
            self.events.say(format!("going on with {id}, from an earlier run")).await;
        }
        self.context.direct.borrow_mut().oversize.is_taking = self.route.submits;
        stopping.run_until_cancelled(self.try_some_directly()).await.transpose()?;
        while !stopping.is_cancelled() && (self.take_back_oversize() || self.has_work()) {
            if let Err(error) = self.take_turn(stopping).await {
                self.on_error(error).await?;
            }
            let submitted = self.file.submissions.iter().map(|submission| submission.ranks.len()).sum();
            self.events.send(RemoteEvent::Submitted(submitted)).await;
            stopping.run_until_cancelled(sleep(TURN)).await;
        }
        match self.route.cancels {
            true => Err(Stop::new("cancelled", "")),
            false => Ok(()),
        }
    }

    /// Gives whether direct calls may bring more.
    fn take_back_oversize(&mut self) -> bool {
        let mut direct = self.context.direct.borrow_mut();
        self.queue.extend(direct.oversize.take_returned());
        let has_time = self.steering.as_ref().is_some_and(|steering| !steering.left().is_zero());
        direct.oversize.is_taking = self.route.submits && has_time;
        direct.oversize.is_taking && direct.is_working
    }

    fn can_go_directly(&self, row: u32) -> bool {
        !self.context.direct.borrow().oversize.contains(row)
    }

    fn has_work(&self) -> bool {
        !self.file.submissions.is_empty() || !(self.queue.is_empty() || self.route.cancels)
    }

    async fn take_turn(&mut self, stopping: &CancellationToken) -> Result<(), RemoteError> {
        let (cancel, submit) = self.steer().await;
        if submit > 0 && self.submitter.pauses.is_over() {
            self.submit(submit, stopping).await?;
        }
        let following = async {
            self.cancel_newest(cancel).await?;
            self.poll().await
        };
        stopping.run_until_cancelled(following).await.unwrap_or(Ok(()))
    }

    async fn try_some_directly(&mut self) -> Result<(), Stop> {
        if self.route.cancels {
            return Ok(());
        }
        let input = self.context.input;
        let mut rows: Vec<_> = self.queue.drain(..self.route.try_first.min(self.queue.len())).collect();
        if self.steering.is_some() {
            for lane in 0..input.pools.len() {
                let own = || self.queue.iter().filter(|&&row| input.lane_of(row as usize) == lane);
                rows.extend(own().take((own().count() / SAMPLE_PART).clamp(1, LARGEST_SAMPLE)));
            }
            self.queue.retain(|row| !rows.contains(row));
        }
        self.send_directly(rows).await;
        let is_late = || self.steering.as_ref().is_some_and(|it| it.left() < it.whole.mul_f64(0.9));
        while !self.context.direct.borrow().backlog.is_empty() && !is_late() {
            sleep(TURN).await;
        }
        if self.route.try_first > 0 && self.context.direct.borrow().errors > 0 {
            return Err(Stop::new(
                "trial_failed",
                "a request that was tried first has errored, so none was submitted",
            ));
        }
        self.warn_if_time_is_short().await;
        Ok(())
    }

    async fn warn_if_time_is_short(&self) {
        let Some(steering) = &self.steering else { return };
        let input = self.context.input;
        let pools = self.pools().await;
        let warning = {
            let direct = self.context.direct.borrow();
            let estimate = TimeEstimate::new(steering.left(), steering.whole, &direct, input, &pools);
            let submitted = self.file.submissions.iter().flat_map(|submission| submission.rows(input));
            outlook(&estimate, &Work::of(input, submitted.chain(self.queue.iter().copied())), steering.left())
        };
        self.events.say(warning).await;
        let most_cost = self.queue.iter().map(|&row| self.context.most_cost(row as usize)).sum();
        if !self.context.limit.has_room_for(most_cost) {
            self.events
                .say("direct calls cost twice as much, so if they take over, --max-cost may stop them".into())
                .await;
        }
    }

    async fn pools(&self) -> Vec<crate::admin::PoolView> {
        ask_status(&self.gateway).await.map(|(_, status)| status.pools).unwrap_or_default()
    }

    /// Hands on what must go directly. Gives how many submissions to cancel, and how many requests to submit.
    async fn steer(&mut self) -> (usize, usize) {
        let (cancel, send_directly, submit) = match &self.steering {
            _ if self.route.cancels => (usize::MAX, 0, 0),
            None if !self.route.submits => (0, self.queue.len(), 0),
            None => (0, 0, self.queue.len()),
            Some(steering) => {
                let input = self.context.input;
                let pools = self.pools().await;
                let direct = self.context.direct.borrow();
                let estimate = TimeEstimate::new(steering.left(), steering.whole, &direct, input, &pools);
                let can_go = |row: &u32| self.can_go_directly(*row);
                let newest_first = self.file.submissions.iter().rev();
                let submitted: Vec<_> = newest_first
                    .map(|submission| Work::of(input, submission.rows(input).filter(can_go)))
                    .collect();
                let (queue, oversize): (VecDeque<_>, VecDeque<_>) =
                    self.queue.iter().copied().partition(can_go);
                let plan = steering.decide(&estimate, input, &direct.backlog, &queue, &submitted);
                self.queue = queue;
                self.queue.extend(&oversize);
                match self.route.submits {
                    true => (plan.cancel, plan.send_directly, plan.submit + oversize.len()),
                    false => (plan.cancel, self.queue.len(), 0),
                }
            }
        };
        let rows = self.queue.drain(..send_directly).collect();
        self.send_directly(rows).await;
        (cancel, submit)
    }

    async fn send_directly(&self, rows: Vec<u32>) {
        if !rows.is_empty() {
            let work = Work::of(self.context.input, rows.iter().copied());
            self.context.direct.borrow_mut().backlog.extend(&work);
            self.events.send(RemoteEvent::SendDirectly(rows)).await;
        }
    }

    /// Up to `most` from the queue's end, so that the direct calls keep its start.
    async fn submit(&mut self, most: usize, stopping: &CancellationToken) -> Result<(), RemoteError> {
        let from = self.queue.len() - most;
        let mut direct = Vec::new();
        let has_failed = |row| self.failures.contains(row);
        let sources = (&mut self.queue, from, &mut direct);
        let made =
            self.submitter.submit(self.context, self.api, self.file, sources, has_failed, stopping).await;
        if !direct.is_empty() {
            let news = "Message Batches does not take some requests, so they go directly, at full price";
            self.events.say_once(news.into()).await;
        }
        self.send_directly(direct).await;
        if let Some(obstacle) = self.submitter.obstacle.take() {
            self.events.say_once(obstacle.into()).await;
        }
        if matches!(made, Ok(Some(_)) | Err(RemoteError::Unanswered(_))) {
            self.submitted_at = Instant::now();
            self.polls = Pauses::new();
        }
        match made {
            Ok(Some((id, requests))) => {
                self.failing_since = None;
                self.events.say(format!("submitted {} as {id}", count(requests as u64, "request"))).await
            }
            Ok(None) => {}
            Err(RemoteError::NotFound | RemoteError::Forbidden(_)) if self.steering.is_some() => {
                self.events
                    .say("Message Batches cannot be used here, so the rest goes directly".into())
                    .await;
                self.route.submits = false;
            }
            Err(RemoteError::NotFound) => {
                return Err(RemoteError::Final(Stop::new(
                    "bad_upstream",
                    "it cannot list or make Message Batches; leave out --via",
                )));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn cancel_newest(&mut self, most: usize) -> Result<(), RemoteError> {
        let may_ask = self.failing_since.is_none() || self.polls.is_over();
        for index in (0..self.file.submissions.len()).rev().take(most).filter(|_| may_ask) {
            let is_of_use =
                self.file.submissions[index].rows(self.context.input).any(|row| self.can_go_directly(row));
            if !is_of_use {
                continue;
            }
            let submission = &mut self.file.submissions[index];
            let Some(id) = submission.id.clone().filter(|_| !submission.is_cancelled) else { continue };
            // Noted first, or after a kill the cancellation would look like someone else's.
            submission.is_cancelled = true;
            submitting::save(self.file)?;
            match self.api.cancel(&id).await {
                // It is rejected if the batch has just ended. The next poll deals with one that is missing.
                Ok(_) | Err(RemoteError::Rejected(_) | RemoteError::NotFound) => {}
                Err(error) => {
                    self.file.submissions[index].is_cancelled = false;
                    return Err(error);
                }
            }
            self.events.say(format!("cancelling {id}; what it has finished is kept")).await;
            self.polls = Pauses::new();
        }
        Ok(())
    }

    async fn poll(&mut self) -> Result<(), RemoteError> {
        if !self.polls.is_over() || self.file.submissions.is_empty() {
            return Ok(());
        }
        self.polls.begin(None);
        // While submissions fail, a list that has none of them does not end the outage.
        let mut has_seen_batch = false;
        let mut missing = Vec::new();
        for index in (0..self.file.submissions.len()).rev() {
            let submission = &self.file.submissions[index];
            let Some(id) = submission.id.clone() else {
                has_seen_batch |= self.find(index).await?;
                continue;
            };
            let batch = match self.api.get(&id).await {
                Err(RemoteError::NotFound) => {
                    missing.push(id);
                    continue;
                }
                batch => batch?,
            };
            has_seen_batch = true;
            if batch.has_ended() {
                let collected = collect(self.api, &id, submission, self.context, &self.events).await?;
                self.close(index, collected).await?;
            } else if submission.is_cancelled && !batch.is_cancelling() {
                // A kill came between the note and the request.
                self.file.submissions[index].is_cancelled = false;
            }
        }
        self.failing_since.take_if(|_| has_seen_batch);
        // The others are collected first, so that deleting the file pays for none of them twice.
        if !missing.is_empty() && missing.len() == self.file.submissions.len() {
            self.events.say(format!("cannot find {}", missing.join(" or "))).await;
            return Err(RemoteError::NotFound);
        }
        Ok(())
    }

    /// For a submission whose answer was lost. Gives whether any batch matches it.
    async fn find(&mut self, index: usize) -> Result<bool, RemoteError> {
        let is_listed_by_now = self.submitted_at.elapsed() >= LISTED_WITHIN;
        let submissions = &mut self.file.submissions;
        let finding = self.search.look_for(self.api, &submissions[index], submissions).await?;
        let has_match = !matches!(finding, Finding::Nothing);
        match finding {
            Finding::Found(id) => {
                submissions[index].id = Some(id.clone());
                self.events.say(format!("found {id} again")).await;
                submitting::save(self.file)?;
            }
            Finding::Running(ids) => {
                let doubt = format!(
                    "the answer to a submission was lost. It may be {}, which only its results can show, so until then \
                     it is neither cancelled nor sent again. If you know that it is yours, you can cancel it in the Console",
                    ids.join(" or ")
                );
                if self.route.cancels && submissions.iter().all(|it| it.id.is_none()) {
                    return Err(RemoteError::Final(Stop::new("unproven_batch", &doubt)));
                }
                self.events.say_once(doubt).await;
            }
            Finding::Nothing if is_listed_by_now => {
                // There may be no time to wait for another such.
                self.route.submits &= self.steering.as_ref().is_none_or(|it| it.left() > 4 * LISTED_WITHIN);
                let rows: Vec<_> = submissions.remove(index).rows(self.context.input).collect();
                rows.iter().for_each(|&row| self.context.limit.release(self.context.most_batch_cost(row)));
                self.queue.extend(rows);
                submitting::save(self.file)?;
            }
            Finding::Nothing | Finding::OnlyForeign => {}
        }
        Ok(has_match)
    }

    async fn close(&mut self, index: usize, collected: Collected) -> Result<(), RemoteError> {
        let Collected { unfinished, saved_by_cache, mut stop } = collected;
        let submission = &self.file.submissions[index];
        let was_cancelled = submission.is_cancelled;
        self.submitter.adds_markers &= saved_by_cache >= 0.0 || !submission.has_markers;
        if let Some(steering) =
            self.steering.as_mut().filter(|_| 2 * unfinished.len() < submission.ranks.len() && !was_cancelled)
        {
            steering.on_batch_done(self.submitted_at.elapsed());
        }
        let mut again = Vec::new();
        for (row, unfinished) in unfinished.into_iter().filter(|(row, _)| self.wanted.contains(row)) {
            match self.failures.add(row, unfinished, submission) {
                Next::WriteError { id, error } => {
                    self.events.send(RemoteEvent::Errored { row: row as usize, id, error }).await;
                    continue;
                }
                Next::Stop(reason) => stop = Some(reason),
                Next::SubmitAgain => {}
            }
            again.push(row);
        }
        if !self.events.keep_results().await {
            return Err(RemoteError::Final(Stop::new("cannot_write", "")));
        }
        let closed = self.file.submissions.remove(index);
        let rows = closed.rows(self.context.input).filter(|row| self.wanted.contains(row));
        rows.for_each(|row| self.context.limit.release(self.context.most_batch_cost(row)));
        // The results came in any order.
        again.sort_by_cached_key(|&row| self.context.sharing.order_of(row));
        self.queue.extend(again);
        self.submitter.pauses = Pauses::new();
        submitting::save(self.file)?;
        stop.map_or(Ok(()), |stop| Err(RemoteError::Final(stop)))
    }

    async fn on_error(&mut self, error: RemoteError) -> Result<(), Stop> {
        let (message, wait) = match error {
            RemoteError::Final(stop) => return Err(stop),
            RemoteError::Forbidden(message) => return Err(Stop::new("bad_key", &message)),
            RemoteError::NotFound => {
                let advice = "use the key of the workspace that made it. Results are kept for 29 days; to send its \
                              requests again, delete";
                return Err(Stop::new("batch_not_found", &format!("{advice} {}", self.file.name())));
            }
            RemoteError::Later { message, wait, .. } => (message, wait),
            RemoteError::Unanswered(message) | RemoteError::Rejected(message) => (message, None),
        };
        self.polls.begin(wait);
        if self.failing_since.is_none() {
            self.events
                .say(format!("Message Batches does not answer as it should; trying again: {message}"))
                .await;
        }
        let lasted = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        let patience = match self.submitter.has_had_answer || !self.file.submissions.is_empty() {
            true => self.route.longest_outage,
            false => self.route.longest_outage.min(UNKNOWN_UPSTREAM_PATIENCE),
        };
        // While there is a time to meet, direct calls may take over.
        match lasted >= patience && self.steering.as_ref().is_none_or(|it| it.left().is_zero()) {
            true => Err(Stop::new("outage", &message)),
            false => Ok(()),
        }
    }
}
