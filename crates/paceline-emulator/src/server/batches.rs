//! Message Batches. A batch's requests finish one after another at even steps, outside the limits of Messages.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use fastrand::Rng;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    reply::{Reply, usual_length},
    request::{Rejection, Request},
};
use crate::{
    cache::Cache,
    call::{Accepted, CallId, Usage},
    hash,
    models::cache_minimum,
    refusal::envelope,
    settings::Settings,
    stats::BatchStats,
};

pub(super) const PATH: &str = "/v1/messages/batches";
pub(super) const LARGEST_BODY: usize = 256 << 20;
const MOST_REQUESTS: usize = 100_000;
const LONGEST_ID: usize = 64;
const USUAL_PAGE: usize = 20;
/// Keeps the ids of its messages apart from those of direct calls.
const FIRST_SERIAL: u64 = 1 << 40;

#[derive(Debug, Deserialize)]
struct Entry {
    custom_id: String,
    params: Box<RawValue>,
}

#[derive(Debug, Default, serde::Serialize)]
struct Counts {
    processing: usize,
    succeeded: usize,
    errored: usize,
    canceled: usize,
    expired: usize,
}

/// Times are since 1970.
#[derive(Debug)]
struct Batch {
    id: String,
    workspace: String,
    created: Duration,
    cancelled: Option<Duration>,
    ended: Option<Duration>,
    size: usize,
    waiting: VecDeque<Entry>,
    results: Vec<String>,
    counts: Counts,
}

#[derive(Debug)]
pub(super) struct Batches {
    all: Vec<Batch>,
    worker: Worker,
}

#[derive(Debug)]
struct Worker {
    settings: Settings,
    cache: Cache,
    rng: Rng,
    stats: BatchStats,
}

impl Batches {
    pub fn new(settings: Settings) -> Self {
        let rng = Rng::with_seed(settings.seed);
        Self {
            all: Vec::new(),
            worker: Worker { settings, cache: Cache::default(), rng, stats: BatchStats::default() },
        }
    }

    pub fn advance(&mut self, now: Duration) -> BatchStats {
        self.all
            .iter_mut()
            .filter(|batch| batch.ended.is_none())
            .for_each(|batch| self.worker.advance(now, batch));
        self.worker.stats
    }

    pub fn create(&mut self, now: Duration, workspace: &str, body: &[u8]) -> Result<Value, Rejection> {
        #[derive(Deserialize)]
        struct Creation {
            requests: VecDeque<Entry>,
        }
        let Creation { requests } = serde_json::from_slice(body)
            .map_err(|error| Rejection::Invalid(format!("The request body is not valid: {error}")))?;
        check(&requests).map_err(Rejection::Invalid)?;
        let queued: usize =
            self.all.iter().filter(|batch| batch.ended.is_none()).map(|batch| batch.size).sum();
        if queued + requests.len() > self.worker.settings.batch_queue {
            return Err(Rejection::QueueFull);
        }
        self.worker.stats.created += 1;
        let batch = Batch {
            id: format!("msgbatch_{:024}", self.worker.stats.created),
            workspace: workspace.into(),
            created: now,
            cancelled: None,
            ended: None,
            size: requests.len(),
            waiting: requests,
            results: Vec::new(),
            counts: Counts::default(),
        };
        let description = batch.describe(&self.worker.settings, "");
        self.all.push(batch);
        Ok(description)
    }

    pub fn get(&mut self, workspace: &str, id: &str, host: &str) -> Result<Value, Rejection> {
        Ok(find(&mut self.all, workspace, id)?.describe(&self.worker.settings, host))
    }

    pub fn cancel(
        &mut self,
        now: Duration,
        workspace: &str,
        id: &str,
        host: &str,
    ) -> Result<Value, Rejection> {
        let batch = find(&mut self.all, workspace, id)?;
        if batch.ended.is_none() {
            batch.cancelled.get_or_insert(now);
        }
        Ok(batch.describe(&self.worker.settings, host))
    }

    /// As JSON lines, last first, since the API promises no order.
    pub fn results(&mut self, workspace: &str, id: &str) -> Result<String, Rejection> {
        let batch = find(&mut self.all, workspace, id)?;
        batch.ended.ok_or_else(|| Rejection::Invalid(format!("Batch {id} is still processing")))?;
        Ok(batch.results.iter().rev().map(String::as_str).collect())
    }

    /// Newest first.
    pub fn list(&self, workspace: &str, query: &str, host: &str) -> Value {
        let parameter = |name| query.split('&').find_map(|pair| pair.strip_prefix(name));
        let limit = parameter("limit=").and_then(|limit| limit.parse().ok()).unwrap_or(USUAL_PAGE);
        let own: Vec<_> = self.all.iter().rev().filter(|batch| batch.workspace == workspace).collect();
        let place = |name| own.iter().position(|batch| Some(&*batch.id) == parameter(name));
        let (page, has_more) = match (place("before_id="), place("after_id=").map_or(0, |after| after + 1)) {
            (Some(end), _) => (&own[end.saturating_sub(limit)..end], end > limit),
            (None, start) => {
                (&own[start..own.len().min(start.saturating_add(limit))], own.len() - start > limit)
            }
        };
        let data: Vec<_> = page.iter().map(|batch| batch.describe(&self.worker.settings, host)).collect();
        let [first, last] = [page.first(), page.last()].map(|batch| batch.map(|batch| &batch.id));
        json!({ "data": data, "has_more": has_more, "first_id": first, "last_id": last })
    }
}

fn find<'a>(all: &'a mut [Batch], workspace: &str, id: &str) -> Result<&'a mut Batch, Rejection> {
    let found = all.iter_mut().find(|batch| batch.id == id && batch.workspace == workspace);
    found.ok_or_else(|| Rejection::NotFound(format!("message_batch: {id}")))
}

/// `params` are checked only when their turn comes.
fn check(requests: &VecDeque<Entry>) -> Result<(), String> {
    if !(1..=MOST_REQUESTS).contains(&requests.len()) {
        return Err(format!("requests: must have 1 to {MOST_REQUESTS} items"));
    }
    let mut seen = HashSet::new();
    for (index, Entry { custom_id, .. }) in requests.iter().enumerate() {
        let is_plain = custom_id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !is_plain || !(1..=LONGEST_ID).contains(&custom_id.len()) || !seen.insert(custom_id) {
            return Err(format!(
                "requests.{index}.custom_id: must be unique, and match ^[a-zA-Z0-9_-]{{1,64}}$"
            ));
        }
    }
    Ok(())
}

impl Batch {
    fn describe(&self, settings: &Settings, host: &str) -> Value {
        let time = |at: Duration| (Timestamp::UNIX_EPOCH + at).to_string();
        // As at the API, no request shows as done until all are.
        let unfinished = Counts { processing: self.size, ..Counts::default() };
        let (status, counts) = match (self.ended, self.cancelled) {
            (Some(_), _) => ("ended", &self.counts),
            (None, Some(_)) => ("canceling", &unfinished),
            (None, None) => ("in_progress", &unfinished),
        };
        json!({
            "id": self.id,
            "type": "message_batch",
            "processing_status": status,
            "request_counts": counts,
            "created_at": time(self.created),
            "expires_at": time(self.created + Duration::from_secs_f64(settings.batch_expiry_seconds)),
            "ended_at": self.ended.map(time),
            "cancel_initiated_at": self.cancelled.map(time),
            "archived_at": null,
            "results_url": self.ended.map(|_| format!("http://{host}{PATH}/{}/results", self.id)),
        })
    }

    fn add_result(&mut self, custom_id: &str, result: &Value) {
        *match result["type"].as_str() {
            Some("succeeded") => &mut self.counts.succeeded,
            Some("errored") => &mut self.counts.errored,
            Some("canceled") => &mut self.counts.canceled,
            _ => &mut self.counts.expired,
        } += 1;
        self.results.push(format!("{}\n", json!({ "custom_id": custom_id, "result": result })));
    }
}

impl Worker {
    fn advance(&mut self, now: Duration, batch: &mut Batch) {
        let seconds = Duration::from_secs_f64;
        let expires = batch.created + seconds(self.settings.batch_expiry_seconds);
        let cancels = batch.cancelled.map(|asked| asked + seconds(self.settings.batch_cancel_seconds));
        let stops = cancels.map_or(expires, |cancels| cancels.min(expires));
        let size = batch.size as f64;
        let whole = seconds(self.settings.batch_seconds);
        loop {
            let due = batch.created + whole.mul_f64((batch.results.len() + 1) as f64 / size);
            let Some(entry) = batch.waiting.pop_front_if(|_| due <= now.min(stops)) else { break };
            let result = self.run(due, &batch.workspace, &entry.params).unwrap_or_else(|rejection| {
                let (_, kind, message) = rejection.describe();
                json!({ "type": "errored", "error": envelope(FIRST_SERIAL, kind, message) })
            });
            batch.add_result(&entry.custom_id, &result);
        }
        if now >= stops {
            let result = json!({ "type": if stops == expires { "expired" } else { "canceled" } });
            std::mem::take(&mut batch.waiting)
                .iter()
                .for_each(|entry| batch.add_result(&entry.custom_id, &result));
        }
        if batch.waiting.is_empty() {
            batch.ended = Some(stops.min(batch.created + whole));
        }
    }

    fn run(&mut self, now: Duration, workspace: &str, params: &RawValue) -> Result<Value, Rejection> {
        let (request, prompt) = Request::parse(params.get().as_bytes())?;
        let max_tokens = request.max_tokens.filter(|&tokens| tokens > 0);
        let is_direct_only =
            request.stream == Some(true) || !request.speed.is_null() || !request.thread.is_null();
        let max_tokens = max_tokens.filter(|_| !is_direct_only).ok_or_else(|| {
            Rejection::Invalid(
                "A batch needs max_tokens above 0, and takes no stream, speed or thread".into(),
            )
        })?;
        let tool = request.tool_to_call()?;
        if self.rng.f64() < self.settings.batch_error_chance {
            return Err(Rejection::Internal);
        }
        let scope = hash::chain(hash::of_text(workspace), hash::of_text(&request.model));
        let lookup = self.cache.look_up(now, scope, &prompt, cache_minimum(&request.model));
        self.cache.store(now, lookup.writes.into_iter().chain(lookup.renewed));
        let length = usual_length(self.settings.seed, self.settings.reply_tokens, &prompt);
        let usage = Usage { output_tokens: length.min(max_tokens), ..lookup.usage };
        self.stats.count(usage);
        let id = CallId(FIRST_SERIAL + self.stats.succeeded);
        let accepted = Accepted { id, usage, first_byte_at: now, ends_at: now, broken: false };
        let mut message = Reply::new(&request, tool, accepted, length > max_tokens).message();
        message["usage"]["service_tier"] = "batch".into();
        Ok(json!({ "type": "succeeded", "message": message }))
    }
}
