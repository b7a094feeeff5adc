//! What the operator should hear of, and how often.

use std::{
    fmt,
    mem::{Discriminant, discriminant},
    time::Duration,
};

use foldhash::HashMap;

use crate::{
    Cause, Dimension, Reason, Shed, Time, WaitStatus,
    time::{MINUTE, SECOND},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    Limit { dimension: Dimension, per_minute: u64, of_workspace: bool },
    Holding(WaitStatus),
    Refused { cause: Cause, retry_after: Option<Duration> },
    TurningAway(Shed),
    BudgetSpent { tenant: String, budget: Shed },
    Throttle { cause: Cause, dimension: Dimension, per_minute: u64, at_once: u64 },
    Concurrency(u32),
    OutageBegan(Cause),
    OutageEnded,
    Outside { dimension: Dimension, share: f64 },
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Limit { dimension, per_minute, of_workspace } => {
                let whose = if of_workspace { "a workspace's" } else { "the" };
                write!(f, "learned {whose} limit of {per_minute} {dimension} a minute")
            }
            Self::Holding(wait) => write!(f, "holding calls; {wait}"),
            Self::Refused { cause, retry_after } => {
                write!(f, "a call was refused or failed ({})", cause.name())?;
                retry_after.map_or(Ok(()), |wait| write!(f, "; the API asks for a wait of {wait:.0?}"))
            }
            Self::BudgetSpent { ref tenant, budget } => {
                write!(f, "refusing the calls of tenant {tenant:?}, since its {}_usd is spent", budget.name())
            }
            Self::TurningAway(reason) => {
                write!(f, "turning calls away with a time to come back ({})", reason.name())
            }
            Self::Throttle { cause, dimension, per_minute, at_once } => write!(
                f,
                "throttling to {per_minute} {dimension} a minute and {at_once} at once after a refusal ({}); \
                 this loosens while none is refused",
                cause.name()
            ),
            Self::Concurrency(cap) => write!(f, "learned a limit of {cap} calls in flight"),
            Self::OutageBegan(cause) => {
                write!(f, "the API is failing ({}); calls wait while one a second tries it", cause.name())
            }
            Self::OutageEnded => write!(f, "the API answers again"),
            Self::Outside { dimension, share } => {
                write!(f, "traffic from elsewhere takes about {:.0}% of the {dimension}", 100.0 * share)
            }
        }
    }
}

type Subject = (Discriminant<Notice>, Option<Cause>, Option<Reason>, Option<String>);

/// Keeps one pool from repeating itself in the log.
#[derive(Debug, Default)]
pub(crate) struct NoticeFilter {
    quiet_until: HashMap<Subject, Time>,
}

impl NoticeFilter {
    pub fn allows(&mut self, now: Time, notice: &Notice) -> bool {
        let (cause, reason, quiet_for) = match *notice {
            Notice::Limit { .. } | Notice::Concurrency(_) | Notice::OutageBegan(_) | Notice::OutageEnded => {
                return true;
            }
            Notice::Refused { cause, .. } => (Some(cause), None, SECOND),
            Notice::Holding(wait) => (wait.cause, Some(wait.reason), MINUTE),
            Notice::Throttle { cause, .. } => (Some(cause), None, MINUTE),
            Notice::TurningAway(_) | Notice::BudgetSpent { .. } => (None, None, MINUTE),
            Notice::Outside { dimension, .. } => (Some(dimension.into()), None, 5 * MINUTE),
        };
        let tenant =
            if let Notice::BudgetSpent { tenant, .. } = notice { Some(tenant.clone()) } else { None };
        let quiet_until = self.quiet_until.entry((discriminant(notice), cause, reason, tenant)).or_default();
        let is_due = *quiet_until <= now;
        if is_due {
            *quiet_until = now + quiet_for;
        }
        is_due
    }
}
