//! How long a run has had failures and no success, and when it has waited enough.

use std::time::Duration;

use paceline_journal::text::span;

use super::summary::Stop;
use crate::proxy::SendFailure;

pub const USUAL_PATIENCE: Duration = Duration::from_hours(1);
/// An upstream that has never answered is more likely mistyped than down.
pub const UNKNOWN_UPSTREAM_PATIENCE: Duration = Duration::from_secs(45);
const WORTH_SAYING: Duration = Duration::from_secs(3);
const SECOND: Duration = Duration::from_secs(1);

pub struct OutageClock {
    /// As the user has set it.
    patience: Option<Duration>,
    has_ever_answered: bool,
    /// In ticks, which a suspended process does not count.
    lasted: Duration,
}

impl OutageClock {
    pub fn new(patience: Option<Duration>, has_ever_answered: bool) -> Self {
        Self { patience, has_ever_answered, lasted: Duration::ZERO }
    }

    /// A request that the gateway gives up on is then an error.
    pub fn is_off(&self) -> bool {
        self.patience == Some(Duration::ZERO)
    }

    pub fn on_success(&mut self) {
        self.lasted = Duration::ZERO;
        self.has_ever_answered = true;
    }

    /// Takes a failure that stands this second. Gives what to tell the user, if it is time to.
    pub fn tick(&mut self, failure: Option<&SendFailure>) -> Option<String> {
        self.lasted = failure.map_or(Duration::ZERO, |_| self.lasted + SECOND);
        let failure = failure?;
        self.has_ever_answered |= !failure.is_unreachable;
        let patience = span(self.patience().as_secs_f64());
        (self.lasted == WORTH_SAYING && !self.is_off())
            .then(|| format!("calls fail; trying for up to {patience}: {}", failure.message))
    }

    pub fn stop(&self, failure: &SendFailure) -> Option<Stop> {
        let hint = match self.has_ever_answered {
            true => "",
            false if failure.message.contains("certificate") => {
                "; set SSL_CERT_FILE to its issuer's certificate"
            }
            false => "; check --upstream and ANTHROPIC_BASE_URL",
        };
        let is_over = !self.is_off() && self.lasted >= self.patience();
        is_over.then(|| Stop::new("outage", &format!("{}{hint}", failure.message)))
    }

    fn patience(&self) -> Duration {
        self.patience.unwrap_or(if self.has_ever_answered {
            USUAL_PATIENCE
        } else {
            UNKNOWN_UPSTREAM_PATIENCE
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds_to_stop(mut clock: OutageClock, is_unreachable: bool) -> Option<u32> {
        let failure = SendFailure { is_unreachable, message: String::new() };
        (1..5_000).find(|_| {
            clock.tick(Some(&failure));
            clock.stop(&failure).is_some()
        })
    }

    #[test]
    fn only_an_upstream_that_has_never_answered_is_given_up_early() {
        assert_eq!(seconds_to_stop(OutageClock::new(None, false), true), Some(45));
        assert_eq!(seconds_to_stop(OutageClock::new(None, true), true), Some(3_600));
        assert_eq!(seconds_to_stop(OutageClock::new(None, false), false), Some(3_600));
        assert_eq!(seconds_to_stop(OutageClock::new(Some(100 * SECOND), false), true), Some(100));
        assert_eq!(seconds_to_stop(OutageClock::new(Some(Duration::ZERO), false), true), None);
    }
}
