//! The Message Batches endpoints.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, Method, Request, StatusCode};
use http_body_util::{BodyExt, Either, Full, Limited};
use jiff::Timestamp;
use paceline_claude::{Fault, read_error_message, read_fault, retry_after, storable_error_text};
use paceline_core::Cause;
use paceline_governor::Failure;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::timeout;

use crate::{
    batch::summary::Stop,
    proxy::{Download, LARGEST_BODY, Upstream},
    redact::without_quotes,
};

const PATH: &str = "/v1/messages/batches";
const ANSWER_WITHIN: Duration = Duration::from_secs(60);
const UPLOAD_WITHIN: Duration = Duration::from_mins(15);
const LARGEST_ANSWER: usize = 4 << 20;
const PAGE: usize = 100;
const LONGEST_MESSAGE: usize = 300;

pub enum RemoteError {
    /// Nothing was done, and it may work later.
    Later {
        message: String,
        wait: Option<Duration>,
        is_limit: bool,
    },
    /// It may have been done.
    Unanswered(String),
    NotFound,
    Forbidden(String),
    Rejected(String),
    Final(Stop),
}

impl RemoteError {
    pub fn asked_wait(&self) -> Option<Duration> {
        if let Self::Later { wait, .. } = self { *wait } else { None }
    }
}

#[derive(Deserialize)]
pub struct Batch {
    pub id: String,
    created_at: String,
    processing_status: String,
    request_counts: std::collections::BTreeMap<String, usize>,
}

impl Batch {
    pub fn has_ended(&self) -> bool {
        self.processing_status == "ended"
    }

    pub fn is_cancelling(&self) -> bool {
        self.processing_status == "canceling"
    }

    pub fn requests(&self) -> usize {
        self.request_counts.values().sum()
    }
}

/// A batch by which to tell those that came later.
#[derive(Clone, Serialize, Deserialize)]
pub struct KnownBatch {
    id: String,
    created_at: String,
}

#[derive(Deserialize)]
struct Page {
    data: Vec<Batch>,
    has_more: bool,
}

pub struct Api {
    pub upstream: Upstream,
    pub headers: HeaderMap,
}

impl Api {
    pub async fn create(&self, body: Bytes) -> Result<Batch, RemoteError> {
        read_json(self.send(Method::POST, "", body).await?).await
    }

    pub async fn get(&self, id: &str) -> Result<Batch, RemoteError> {
        self.ask(Method::GET, &format!("/{}", escaped(id))).await
    }

    pub async fn cancel(&self, id: &str) -> Result<Batch, RemoteError> {
        self.ask(Method::POST, &format!("/{}/cancel", escaped(id))).await
    }

    /// From the upstream, and never from the address that a reply names, which the key must not follow.
    pub async fn results(&self, id: &str) -> Result<ResultLines, RemoteError> {
        let body = self.send(Method::GET, &format!("/{}/results", escaped(id)), Bytes::new()).await?;
        Ok(ResultLines { body, unread: BytesMut::new(), searched: 0 })
    }

    pub async fn newest(&self) -> Result<Option<KnownBatch>, RemoteError> {
        let page: Page = self.ask(Method::GET, "?limit=1").await?;
        Ok(page.data.into_iter().next().map(|Batch { id, created_at, .. }| KnownBatch { id, created_at }))
    }

    pub async fn created_after(&self, newest_before: Option<&KnownBatch>) -> Result<Vec<Batch>, RemoteError> {
        let time = |text: &str| text.parse::<Timestamp>().ok();
        // That batch itself may have been deleted.
        let is_later = |batch: &Batch| {
            newest_before
                .is_none_or(|mark| batch.id != mark.id && time(&batch.created_at) >= time(&mark.created_at))
        };
        let mut found: Vec<Batch> = Vec::new();
        loop {
            let after =
                found.last().map(|last| format!("&after_id={}", escaped(&last.id))).unwrap_or_default();
            let Page { data, has_more } = self.ask(Method::GET, &format!("?limit={PAGE}{after}")).await?;
            let is_last_page = !has_more || data.is_empty() || !data.iter().all(is_later);
            found.extend(data.into_iter().take_while(is_later));
            if is_last_page {
                return Ok(found);
            }
        }
    }

    async fn ask<T: DeserializeOwned>(&self, method: Method, rest: &str) -> Result<T, RemoteError> {
        read_json(self.send(method, rest, Bytes::new()).await?).await
    }

    async fn send(&self, method: Method, rest: &str, body: Bytes) -> Result<Download, RemoteError> {
        let request = Request::builder().method(method).uri(format!("{PATH}{rest}")).body(());
        let (head, ()) = request.expect("its path is escaped").into_parts();
        let patience = if body.is_empty() { ANSWER_WITHIN } else { UPLOAD_WITHIN };
        let sending =
            self.upstream.send_with(&head, self.headers.clone(), Either::Right(Full::new(body.clone())));
        let (reply, answer) = match timeout(patience, sending).await {
            Ok(Ok(reply)) => reply.into_parts(),
            Ok(Err(Failure::Unreachable(message) | Failure::Blocked(message))) => {
                return Err(RemoteError::Later { message, wait: None, is_limit: false });
            }
            Ok(Err(Failure::Interrupted(message))) => return Err(RemoteError::Unanswered(message)),
            Err(_) => return Err(RemoteError::Unanswered("there was no answer".into())),
        };
        if reply.status.is_success() {
            return Ok(answer);
        }
        let error = read_whole(answer).await.unwrap_or_default();
        // An answer to a submission may quote any of its prompts.
        let words = match body.is_empty() {
            true => read_error_message(&reply.headers, &error),
            false => storable_error_text(&reply.headers, &error, true),
        };
        let words = words.unwrap_or_else(|| format!("status {}", reply.status));
        let message =
            without_quotes(&words[..words.floor_char_boundary(LONGEST_MESSAGE)], &self.headers, b"");
        let wait = retry_after(&reply.headers);
        Err(match (read_fault(reply.status, &reply.headers, &error), reply.status) {
            (_, StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED) => RemoteError::NotFound,
            (Fault::Account(cause), _) => RemoteError::Final(Stop::new(cause, &message)),
            (Fault::RequestOrAccount, _) => RemoteError::Forbidden(message),
            (_, StatusCode::TOO_MANY_REQUESTS) => RemoteError::Later { message, wait, is_limit: true },
            (Fault::Request | Fault::Oversize, _) => RemoteError::Rejected(message),
            (Fault::Postponed(_) | Fault::Upstream(Cause::Overloaded | Cause::Unreachable), _) => {
                RemoteError::Later { message, wait, is_limit: false }
            }
            (Fault::Upstream(_) | Fault::Interrupted, _) => RemoteError::Unanswered(message),
        })
    }
}

fn escaped(id: &str) -> String {
    form_urlencoded::byte_serialize(id.as_bytes()).collect()
}

async fn read_whole(body: Download) -> Option<Bytes> {
    Some(timeout(ANSWER_WITHIN, Limited::new(body, LARGEST_ANSWER).collect()).await.ok()?.ok()?.to_bytes())
}

async fn read_json<T: DeserializeOwned>(body: Download) -> Result<T, RemoteError> {
    let json = read_whole(body).await.and_then(|bytes| serde_json::from_slice(&bytes).ok());
    json.ok_or_else(|| RemoteError::Unanswered("the answer was cut short, or is not the API's".into()))
}

pub struct ResultLines {
    body: Download,
    unread: BytesMut,
    /// So much of that has no line break.
    searched: usize,
}

impl ResultLines {
    pub async fn next(&mut self) -> Result<Option<Bytes>, RemoteError> {
        loop {
            if let Some(at) = self.unread[self.searched..].iter().position(|&byte| byte == b'\n') {
                return Ok(Some(self.unread.split_to(std::mem::take(&mut self.searched) + at + 1).freeze()));
            }
            self.searched = self.unread.len();
            match timeout(ANSWER_WITHIN, self.body.frame()).await {
                Ok(Some(Ok(frame))) if self.searched < LARGEST_BODY => {
                    self.unread.extend_from_slice(&frame.into_data().unwrap_or_default());
                }
                Ok(None) => {
                    self.searched = 0;
                    return Ok(Some(self.unread.split().freeze()).filter(|last| !last.is_empty()));
                }
                _ => return Err(RemoteError::Unanswered("the results broke off".into())),
            }
        }
    }
}
