//! Makes one submission, as large as the API's limits turn out to allow.

use std::collections::VecDeque;

use anyhow::Result;
use tokio_util::sync::CancellationToken;

use super::{
    api::{Api, KnownBatch, RemoteError},
    pauses::Pauses,
    submission::Draft,
    submission_file::SubmissionFile,
};
use crate::batch::{context::Context, reader::Reader, summary::Stop};

/// The API's limit.
const MOST_REQUESTS: usize = 100_000;
/// The API takes 256 MB, but a body is held in memory, and a smaller one is sooner sent again.
const MOST_BYTES: usize = 32 << 20;
/// What stands around a request's body, at most.
const FRAME_BYTES: usize = 256;
/// Finding one bad request among the most takes 17 halvings.
const MOST_REJECTIONS: u32 = 40;

pub struct Submitter {
    pub pauses: Pauses,
    /// Until results show that they do not pay.
    pub adds_markers: bool,
    pub has_had_answer: bool,
    /// What has held submissions up, for the user to hear.
    pub obstacle: Option<&'static str>,
    /// It halves when the API refuses a submission, and doubles when it takes one.
    most_requests: usize,
    rejections: u32,
}

impl Submitter {
    pub fn new() -> Self {
        Self {
            pauses: Pauses::new(),
            adds_markers: true,
            has_had_answer: false,
            obstacle: None,
            most_requests: MOST_REQUESTS,
            rejections: 0,
        }
    }

    /// Takes rows of the queue from that place on, and lists those that must go directly. Gives the batch's id and
    /// size, if one was made.
    pub async fn submit(
        &mut self,
        context: Context<'_>,
        api: &Api,
        file: &mut SubmissionFile,
        (queue, from, direct): (&mut VecDeque<u32>, usize, &mut Vec<u32>),
        has_failed: impl Fn(u32) -> bool,
        stopping: &CancellationToken,
    ) -> Result<Option<(String, usize)>, RemoteError> {
        if !context.limit.has_room_for(context.most_batch_cost(queue[from])) {
            return if context.limit.is_settled() {
                Err(RemoteError::Final(context.limit.stop()))
            } else {
                Ok(None)
            };
        }
        let newest_before = api.newest().await.inspect_err(|error| self.pauses.begin(error.asked_wait()))?;
        self.has_had_answer = true;
        let rows = self.take_rows(context, queue, from);
        let draft = self.write(context, &rows, newest_before, direct, has_failed).await;
        let draft =
            draft.map_err(|error| RemoteError::Final(Stop::new("input_changed", &format!("{error:#}"))))?;
        direct.iter().for_each(|&row| context.limit.release(context.most_batch_cost(row)));
        // From here on a stop waits, so that the API's answer is not lost.
        let Some((submission, body)) = draft.finish().filter(|_| !stopping.is_cancelled()) else {
            return Ok(None);
        };
        let rows: Vec<_> = submission.rows(context.input).collect();
        let index = file.submissions.len();
        file.submissions.push(submission);
        save(file).inspect_err(|_| file.submissions.truncate(index))?;
        let error = match api.create(body.into()).await {
            Ok(batch) => {
                self.most_requests = MOST_REQUESTS.min(2 * self.most_requests);
                self.rejections = 0;
                file.submissions[index].id = Some(batch.id.clone());
                return save(file).map(|()| Some((batch.id, rows.len())));
            }
            Err(error @ RemoteError::Unanswered(_)) => {
                self.pauses.begin(None);
                return Err(error);
            }
            Err(error) => error,
        };
        file.submissions.truncate(index);
        save(file)?;
        rows.iter().for_each(|&row| context.limit.release(context.most_batch_cost(row)));
        match (&error, &rows[..]) {
            // Sent directly, it gets an error of its own.
            (RemoteError::Rejected(_), &[row]) => direct.push(row),
            _ => {
                let later = queue.split_off(from);
                queue.extend(rows.iter().copied().chain(later));
            }
        }
        self.on_refusal(error, rows.len(), file.submissions.is_empty()).map(|()| None)
    }

    /// Reserves what they could cost.
    fn take_rows(&mut self, context: Context<'_>, queue: &mut VecDeque<u32>, from: usize) -> Vec<u32> {
        let mut count = 0;
        let mut bytes = 0;
        for &row in queue.range(from..).take(self.most_requests) {
            let cost = context.most_batch_cost(row);
            bytes += context.input.bytes_of(row as usize) + FRAME_BYTES;
            if count > 0 && bytes > MOST_BYTES {
                break;
            }
            if !context.limit.has_room_for(cost) {
                self.obstacle = Some(
                    "--max-cost allows for every reply reaching its max_tokens, so the rest waits for results. A higher \
                     limit or a lower max_tokens takes fewer rounds",
                );
                break;
            }
            context.limit.reserve(cost);
            count += 1;
        }
        queue.drain(from..from + count).collect()
    }

    async fn write(
        &self,
        context: Context<'_>,
        rows: &[u32],
        newest_before: Option<KnownBatch>,
        direct: &mut Vec<u32>,
        has_failed: impl Fn(u32) -> bool,
    ) -> Result<Draft> {
        let mut draft = Draft::new(newest_before);
        let mut reader = Reader::new(context.input)?;
        reader.extend(rows.iter().copied());
        while let Some(job) = reader.next_job().await? {
            let row = job.row as u32;
            let rank = context.input.rank_of(job.row);
            let is_marked = self.adds_markers && !has_failed(row);
            let places = if is_marked { context.sharing.places(job.row) } else { Vec::new() };
            if !draft.add(job, rank, &places, context.models) {
                direct.push(row);
            }
        }
        Ok(draft)
    }

    fn on_refusal(
        &mut self,
        error: RemoteError,
        requests: usize,
        has_none_out: bool,
    ) -> Result<(), RemoteError> {
        match error {
            RemoteError::Rejected(message) => {
                self.rejections += 1;
                self.most_requests = requests.div_ceil(2);
                let is_hopeless = self.rejections > MOST_REJECTIONS;
                if is_hopeless {
                    Err(RemoteError::Final(Stop::new("batches_rejected", &message)))
                } else {
                    Ok(())
                }
            }
            // The organization's queue is full. Room comes as its batches end, but there may never be enough.
            RemoteError::Later { is_limit: true, wait, .. } => {
                if has_none_out {
                    self.most_requests = requests.div_ceil(2);
                }
                self.obstacle = Some("Message Batches takes no more for now; waiting for room");
                self.pauses.begin(wait);
                Ok(())
            }
            error => {
                self.pauses.begin(error.asked_wait());
                Err(error)
            }
        }
    }
}

pub fn save(file: &SubmissionFile) -> Result<(), RemoteError> {
    file.save()
        .map_err(|error| RemoteError::Final(Stop::new("cannot_write", &format!("{}: {error}", file.name()))))
}
