//! Turns a journal's attempts back into the calls that programs made.

mod api;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use api::Evidence;
use paceline_core::{Cause, Digest, Fate, Price, Priority, Record, Tokens};

use super::{
    Call, Outcome, Program, Traffic, Waits,
    outcome::binding,
    workers::{self, Callers, Interval},
};

/// Seconds with nothing under way, after which a caller's calls count as a new run.
const NEW_RUN_AFTER: f64 = 60.0;
/// Seconds by which an attempt may seem to begin apart from the end of the last.
const SLACK: f64 = 0.1;

/// A call, with all its attempts so far. Times are seconds since the journal's first row.
struct Seen {
    life: Interval,
    /// When its last attempt left.
    sent: f64,
    pool: Arc<str>,
    key: Digest,
    caller: (Digest, Priority),
    sdk_retries: u32,
    fate: Fate,
    /// It was taken back unsent, and made again by a later run.
    is_replaced: bool,
    call: Call,
}

/// What one key met in one pool.
#[derive(Default)]
struct Tally {
    evidence: Evidence,
    held: BTreeMap<Cause, f64>,
    refused: BTreeMap<Cause, f64>,
    turned_away: usize,
}

#[derive(Default)]
pub struct Recording {
    first_ms: Option<u64>,
    calls: Vec<Seen>,
    /// Unfinished calls: by the gateway's number for them, and by what their SDK would send next.
    refused: HashMap<(Digest, u64), usize>,
    returned: HashMap<(Digest, u32), Vec<(f64, usize)>>,
    /// Those that were taken back unsent, as when a batch is stopped.
    withdrawn: HashMap<Digest, Vec<usize>>,
    tallies: BTreeMap<(Arc<str>, Digest), Tally>,
    /// By key, since a key's first calls do not know theirs.
    organizations: HashMap<Digest, Digest>,
}

impl Recording {
    pub fn calls(&self) -> usize {
        self.calls.len()
    }

    /// In order of ending. `price` is today's, for what the record has no cost of.
    pub fn add(&mut self, record: &Record, price: Option<Price>) {
        let attempt = &record.attempt;
        let ended =
            record.ended_ms.saturating_sub(*self.first_ms.get_or_insert(record.ended_ms)) as f64 / 1e3;
        let sent = ended - attempt.duration.as_secs_f64();
        let began = sent - attempt.queued.as_secs_f64();
        if record.details.organization_id.is_some() {
            self.organizations.insert(attempt.key, attempt.organization);
        }
        // What an advisor or a fallback used is no call.
        if attempt.number == 0 && attempt.fate == Fate::Finished {
            return;
        }
        let call = call_of(record, price);
        self.tally(record, sent, call);

        let earlier = self.earlier(record, began);
        let seen = Seen {
            life: Interval { began: earlier.map_or(began, |index| self.calls[index].life.began), ended },
            sent,
            pool: attempt.pool.clone(),
            key: attempt.key,
            caller: (attempt.account, attempt.priority),
            sdk_retries: attempt.sdk_retries,
            fate: attempt.fate,
            is_replaced: false,
            call,
        };
        let index = earlier.unwrap_or(self.calls.len());
        match earlier {
            Some(index) => self.calls[index] = seen,
            None => {
                self.replace_withdrawn(attempt.fingerprint, began);
                self.calls.push(seen);
            }
        }
        if attempt.fate == Fate::Abandoned && attempt.number == 0 {
            self.withdrawn.entry(attempt.fingerprint).or_default().push(index);
        }
        if !matches!(attempt.fate, Fate::Finished | Fate::Rejected) {
            self.refused.insert((attempt.fingerprint, record.call), index);
            let next = (attempt.fingerprint, attempt.sdk_retries.saturating_add(1));
            self.returned.entry(next).or_default().push((ended, index));
        }
    }

    /// The call of which this is a further attempt, by the gateway or by the caller's SDK.
    fn earlier(&mut self, Record { call, attempt, .. }: &Record, began: f64) -> Option<usize> {
        // Numbers start afresh with each gateway, so the times must fit too.
        let follows =
            |index: &usize| attempt.number != 1 && (began - self.calls[*index].life.ended).abs() < SLACK;
        if let Some(index) = self.refused.remove(&(attempt.fingerprint, *call)).filter(follows) {
            return Some(index);
        }
        let waiting = self.returned.get_mut(&(attempt.fingerprint, attempt.sdk_retries))?;
        loop {
            // The latest, since a call that was given up long ago may have been the same.
            let latest = waiting.partition_point(|&(ended, _)| ended < began + SLACK).checked_sub(1)?;
            let (_, index) = waiting.remove(latest);
            let seen = &self.calls[index];
            if seen.fate != Fate::Finished && seen.sdk_retries < attempt.sdk_retries {
                return Some(index);
            }
        }
    }

    fn replace_withdrawn(&mut self, fingerprint: Digest, began: f64) {
        let Some(withdrawn) = self.withdrawn.get_mut(&fingerprint) else { return };
        if let Some(index) = withdrawn.pop_if(|index| self.calls[*index].life.ended < began) {
            let earlier = &mut self.calls[index];
            // Its SDK may have brought it back meanwhile.
            earlier.is_replaced = earlier.fate == Fate::Abandoned;
        }
    }

    fn tally(&mut self, record: &Record, sent: f64, call: Call) {
        let attempt = &record.attempt;
        let tally = self.tallies.entry((attempt.pool.clone(), attempt.key)).or_default();
        tally.evidence.add(record, sent, call);
        if let Some(cause) = attempt.waited_for {
            *tally.held.entry(cause).or_default() += attempt.queued.as_secs_f64();
        }
        match attempt.fate {
            Fate::Failed(cause) if record.details.status == Some(429) => {
                *tally.refused.entry(cause).or_default() += 1.0
            }
            Fate::TurnedAway(_) => tally.turned_away += 1,
            _ => {}
        }
    }

    /// One for each pool of each organization. Calls that the API rejected as wrong are left out.
    pub fn finish(self) -> Vec<Traffic> {
        let organization = |key| self.organizations.get(&key).copied();
        let mut pools: BTreeMap<_, (Vec<Seen>, Vec<Tally>)> = BTreeMap::new();
        for seen in self.calls.into_iter().filter(|seen| seen.fate != Fate::Rejected && !seen.is_replaced) {
            pools.entry((seen.pool.clone(), organization(seen.key))).or_default().0.push(seen);
        }
        for ((pool, key), tally) in self.tallies {
            pools.entry((pool, organization(key))).and_modify(|(_, tallies)| tallies.push(tally));
        }
        let first_second = (self.first_ms.unwrap_or(0) % 60_000) as f64 / 1e3;
        pools
            .into_iter()
            .map(|((pool, _), (calls, tallies))| traffic(&pool, calls, tallies, first_second))
            .collect()
    }
}

/// What the reply stated or, for a call that got none, what was expected.
fn call_of(Record { attempt, details, .. }: &Record, price: Option<Price>) -> Call {
    let expected =
        Tokens { input: attempt.estimated_input, output: attempt.estimated_output, ..Tokens::default() };
    let mut call = Call::of(attempt.tokens.unwrap_or(expected), 0, attempt.cache_reads_count, price);
    if let Some(usd) = details.cost_usd {
        call.cost.get_or_insert_default().usd = usd;
    }
    Call { streamed: attempt.streamed, ..call }
}

fn traffic(pool: &str, mut calls: Vec<Seen>, tallies: Vec<Tally>, first_second: f64) -> Traffic {
    calls.sort_by(|a, b| a.life.began.total_cmp(&b.life.began));
    let start = calls[0].life.began;
    let mut all = Tally::default();
    for tally in tallies {
        all.evidence.merge(tally.evidence);
        tally.held.into_iter().for_each(|(cause, seconds)| *all.held.entry(cause).or_default() += seconds);
        tally.refused.into_iter().for_each(|(cause, count)| *all.refused.entry(cause).or_default() += count);
        all.turned_away += tally.turned_away;
    }
    let finished = || calls.iter().filter(|seen| seen.fate == Fate::Finished);
    let recorded = Outcome {
        calls: calls.len(),
        finished: finished().count(),
        refusals: all.refused.values().sum::<f64>() as u64,
        turned_away: all.turned_away,
        seconds: calls.iter().map(|seen| seen.life.ended - start).fold(0.0, f64::max),
        wait_seconds: Waits::of(finished().map(|seen| seen.sent - seen.life.began)),
        binding: binding(all.held, all.refused, calls.len()),
        ..Outcome::default()
    };
    let mut traffic = all.evidence.into_traffic();
    traffic.hidden.start_second = (first_second + start).rem_euclid(60.0);
    traffic.programs = programs(&calls, start);
    traffic.is_batch = traffic.programs.iter().all(|program| program.keeps_line);
    Traffic { pool: pool.into(), recorded: Some(recorded), ..traffic }
}

/// Each caller's calls, cut into runs.
fn programs(calls: &[Seen], start: f64) -> Vec<Program> {
    let mut runs = Vec::<Vec<&Seen>>::new();
    let mut latest = HashMap::new();
    let mut accounts = HashMap::new();
    for seen in calls {
        let (index, busy_until) = latest.entry(seen.caller).or_insert((0, f64::NEG_INFINITY));
        if seen.life.began > *busy_until + NEW_RUN_AFTER {
            *index = runs.len();
            runs.push(Vec::new());
        }
        *busy_until = seen.life.ended.max(*busy_until);
        runs[*index].push(seen);
    }
    let program = |run: Vec<&Seen>| {
        let lives: Vec<_> = run
            .iter()
            .map(|seen| Interval { began: seen.life.began - start, ended: seen.life.ended - start })
            .collect();
        let waits: Vec<_> = run
            .iter()
            .zip(&lives)
            .map(|(seen, life)| Interval { ended: seen.sent - start, ..*life })
            .collect();
        let calls = run.iter().zip(&lives).map(|(seen, life)| Call { at: life.began, ..seen.call }).collect();
        let (account, priority) = run[0].caller;
        let next = accounts.len() as u64;
        let account = *accounts.entry(account).or_insert(next);
        let mut program = Program { calls, account, priority, ..Program::default() };
        match workers::detect(&lives, &waits) {
            Callers::Workers(workers, pauses) => {
                program.workers = Some(workers);
                program.calls[workers..]
                    .iter_mut()
                    .zip(pauses)
                    .for_each(|(call, pause)| call.pause = Some(pause));
            }
            Callers::Line { length, from } => {
                program.workers = Some(length);
                program.keeps_line = true;
                program.calls[from..].iter_mut().for_each(|call| call.pause = Some(0.0));
            }
            Callers::Arrivals => {}
        }
        program
    };
    runs.into_iter().map(program).collect()
}
