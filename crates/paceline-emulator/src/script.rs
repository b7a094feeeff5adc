//! What the settings say must happen at given times, counted from the first call.

use std::{collections::VecDeque, ops::Range, time::Duration};

use crate::{
    refusal::RefusalKind,
    settings::{Limits, OutageKind, Settings},
};

#[derive(Debug, Default)]
pub(crate) struct Script {
    limit_changes: VecDeque<(Duration, Limits)>,
    strays: VecDeque<(Duration, RefusalKind)>,
    outage: Option<(Range<Duration>, RefusalKind)>,
}

impl Script {
    pub fn starting(start: Duration, settings: &Settings) -> Self {
        let time = |seconds| start + Duration::from_secs_f64(seconds);
        let limits = settings.limits();
        let mut limit_changes: Vec<_> =
            settings.limit_change.iter().map(|it| (time(it.seconds), limits.scaled(it.factor))).collect();
        limit_changes.sort_by_key(|&(at, _)| at);
        let mut strays: Vec<_> = settings.stray.iter().map(|it| (time(it.seconds), it.kind)).collect();
        strays.sort();
        let kind = match settings.outage_kind {
            OutageKind::Overloaded => RefusalKind::Overloaded,
            OutageKind::ServerError => RefusalKind::ServerError,
            OutageKind::Unreachable => RefusalKind::Unreachable,
        };
        let begins = settings.outage_after_seconds;
        let outage = settings.outage_seconds.map(|seconds| (time(begins)..time(begins + seconds), kind));
        Self { limit_changes: limit_changes.into(), strays: strays.into(), outage }
    }

    pub fn take_limit_change(&mut self, now: Duration) -> Option<(Duration, Limits)> {
        self.limit_changes.pop_front_if(|(at, _)| *at <= now)
    }

    pub fn take_stray(&mut self, now: Duration) -> Option<RefusalKind> {
        self.strays.pop_front_if(|(at, _)| *at <= now).map(|(_, kind)| kind)
    }

    pub fn outage(&self, now: Duration) -> Option<RefusalKind> {
        self.outage.as_ref().filter(|(span, _)| span.contains(&now)).map(|&(_, kind)| kind)
    }
}
