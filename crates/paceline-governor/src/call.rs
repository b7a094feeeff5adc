//! A Messages call that has been read.

use std::{sync::Arc, time::Duration};

use paceline_claude::LongWaits;
use paceline_core::{Caller, Cause, Details, Digest, FailurePatience, Record, Request};

use crate::auto_cache::Marking;

pub(crate) type OnRefusal = Arc<dyn Fn(Cause, Option<&str>) + Send + Sync>;

pub(crate) type OnRecord = Arc<dyn Fn(&Record) + Send + Sync>;

/// A Messages call, read and ready for [`Governor::send`](crate::Governor::send).
pub struct Call {
    pub(crate) caller: Caller,
    pub(crate) request: Request,
    pub(crate) settings: Digest,
    pub(crate) bytes: u64,
    pub(crate) details: Details,
    pub(crate) long_waits: LongWaits,
    pub(crate) on_refusal: Option<OnRefusal>,
    pub(crate) on_record: Option<OnRecord>,
    pub(crate) marking: Option<Marking>,
}

impl Call {
    /// The call as it came, if it has been given cache breakpoints.
    pub(crate) fn original(&mut self) -> Option<Self> {
        let prefixes = self.marking.as_mut()?.original_prefixes.take()?;
        let mut request = self.request.clone();
        request.prompt.prefixes = prefixes;
        Some(Self {
            caller: self.caller,
            request,
            details: self.details.clone(),
            on_refusal: self.on_refusal.clone(),
            on_record: self.on_record.clone(),
            marking: None,
            ..*self
        })
    }

    /// Its caller has already waited this long.
    pub(crate) fn count_wait(&mut self, waited: Duration) {
        for left in self.caller.patience.iter_mut().chain(&mut self.caller.deadline) {
            *left = left.saturating_sub(waited);
        }
    }

    /// Who sends it, as its headers and options show.
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// Has its failures retried for less than its deadline.
    pub fn set_failure_patience(&mut self, patience: FailurePatience) {
        self.caller.failure_patience = Some(patience);
    }

    /// `report` is told the cause and the storable words of each attempt that is refused or fails before its
    /// reply begins.
    pub fn on_refusal(&mut self, report: impl Fn(Cause, Option<&str>) + Send + Sync + 'static) {
        self.on_refusal = Some(Arc::new(report));
    }

    /// If the governor has a recorder, `report` is shown each attempt's record. It is dropped when the call is over.
    pub fn on_record(&mut self, report: impl Fn(&Record) + Send + Sync + 'static) {
        self.on_record = Some(Arc::new(report));
    }

    /// What its body asks for.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Its tenant, as the caller named it.
    pub fn tenant(&self) -> Option<Arc<str>> {
        self.details.tenant.clone()
    }

    /// Equal for calls with one caller and one prompt, however their JSON is laid out.
    pub fn prompt_digest(&self) -> Digest {
        let prompt = self.request.prompt.prefixes.last().map_or(0, |whole| whole.digest.0);
        Digest(prompt ^ self.caller.account.unwrap_or(self.caller.key).0.rotate_left(42))
    }

    /// Of what the request holds besides its prompt.
    pub fn settings_digest(&self) -> Digest {
        self.settings
    }
}

#[cfg(any(feature = "reqwest", feature = "tower"))]
pub(crate) fn is_messages_call(method: &http::Method, path: &str) -> bool {
    method == http::Method::POST && path.trim_end_matches('/').ends_with("/v1/messages")
}
