//! One call's added cache breakpoints, from planning them to learning from the reply.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header::CONTENT_LENGTH};
use paceline_claude::{Bill, Insertions, Layout, Service};
use paceline_core::{CacheAction, CachePlan, Caller, Marker, Prefix, Price, Request, SHORT_LIFETIME, Tokens};

use crate::driver::Inner;

/// Whether cache breakpoints are added to a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AutoCache {
    /// Its body passes unchanged.
    Off,
    /// Where the traffic so far shows that they pay.
    On,
    /// At the [places](paceline_core::Place) with these numbers, for a caller that knows which calls are to come.
    At(Vec<u32>),
}

/// What one attempt adds to the call's body, which is nothing unless breakpoints are being added.
#[derive(Default)]
pub struct Additions(Insertions);

impl Additions {
    /// The body to send in place of the call's own. It corrects any `content-length`.
    pub fn apply(&self, headers: &mut HeaderMap, body: &Bytes) -> Bytes {
        if self.0.is_empty() {
            return body.clone();
        }
        let marked = self.0.apply(body);
        if let Some(length) = headers.get_mut(CONTENT_LENGTH) {
            *length = marked.len().into();
        }
        marked.into()
    }
}

pub(crate) struct Marking {
    inner: Arc<Inner>,
    plan: CachePlan,
    insertions: Insertions,
    /// Those of the body as it came, if the request has been given others.
    pub original_prefixes: Option<Vec<Prefix>>,
    /// Some of what the cache saves is then the caller's own doing.
    has_own_breakpoints: bool,
    /// For the last attempt.
    pub action: CacheAction,
    has_run: bool,
}

impl Marking {
    /// Gives `request` the prefixes that it will have once marked.
    pub fn plan(
        inner: &Arc<Inner>,
        choice: &AutoCache,
        caller: &Caller,
        request: &mut Request,
        layout: Layout,
        body: &[u8],
    ) -> Self {
        let outline = &layout.outline;
        let now = inner.now();
        let plan = match choice {
            AutoCache::At(numbers) => {
                let wanted: Vec<_> =
                    numbers.iter().map(|&number| Marker { number, lifetime: SHORT_LIFETIME }).collect();
                inner.cache_planner().plan_at(now, caller, request, outline, &wanted)
            }
            _ => {
                let price = inner.models().prices.of(&request.model.name, Service::default());
                let price = price.filter(|price| price.input > 0.0).unwrap_or(Price::PROPORTIONS);
                inner.cache_planner().plan(now, caller, request, outline, &price)
            }
        };
        let has_own_breakpoints = outline.has_breakpoints();
        let marked = (!plan.markers.is_empty()).then(|| layout.mark(body, &plan.markers, &inner.hasher));
        let (insertions, prefixes) = marked.flatten().unzip();
        Self {
            inner: inner.clone(),
            plan,
            insertions: insertions.unwrap_or_default(),
            original_prefixes: prefixes.map(|marked| std::mem::replace(&mut request.prompt.prefixes, marked)),
            has_own_breakpoints,
            action: CacheAction::Unmarked,
            has_run: false,
        }
    }

    pub fn on_send(&mut self) -> Additions {
        if self.action == CacheAction::Rejected {
            return Additions::default();
        }
        let is_allowed = self.inner.cache_planner().on_send(self.inner.now(), &mut self.plan);
        let is_marked = is_allowed && !self.insertions.is_empty();
        self.action = if is_marked { CacheAction::Marked } else { CacheAction::Unmarked };
        Additions(if is_marked { self.insertions.clone() } else { Insertions::default() })
    }

    /// An upstream may choke on the markers without saying so.
    pub fn leave_out_markers(&mut self) {
        self.insertions = Insertions::default();
    }

    pub fn on_accepted(&mut self) {
        self.has_run = true;
        if self.action == CacheAction::Rejected {
            self.inner.cache_planner().on_rejection(&self.plan);
        }
    }

    pub fn on_usage(&self, tokens: &Tokens) {
        if self.action == CacheAction::Marked {
            self.inner.cache_planner().on_usage(self.inner.now(), &self.plan, tokens);
        }
    }

    pub fn saved(&self, bill: Option<Bill>) -> Option<f64> {
        let is_ours = self.action == CacheAction::Marked && !self.has_own_breakpoints;
        bill.filter(|_| is_ours).map(|bill| bill.saved_by_cache)
    }

    /// The value of the reply's `paceline-auto-cache`.
    pub fn describe(&self, tokens: Option<Tokens>, bill: Option<Bill>) -> Option<HeaderValue> {
        let mut parts = vec![self.action.name().to_owned()];
        if self.action == CacheAction::Marked {
            parts.push(format!("breakpoints={}", self.plan.markers.len()));
            parts.extend(
                tokens.map(|tokens| format!("read={}; written={}", tokens.cache_read, tokens.cache_write)),
            );
            parts.extend(self.saved(bill).map(|saved| format!("saved-usd={saved:.6}")));
        }
        parts.join("; ").try_into().ok()
    }
}

impl Drop for Marking {
    fn drop(&mut self) {
        if !self.has_run {
            self.inner.cache_planner().on_never_ran(std::mem::take(&mut self.plan));
        }
    }
}
