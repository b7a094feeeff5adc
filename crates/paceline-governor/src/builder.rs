use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroU64,
    time::Duration,
};

use paceline_claude::{Hasher, Models};
use paceline_core::Policy;

use crate::{Governor, controls::LONGEST_DEADLINE, driver::Inner};

/// Settings for a [`Governor`]. Each means what the gateway's setting of that name does, and none is needed.
///
/// ```
/// # async fn example() {
/// let governor = paceline_governor::Governor::builder().max_in_flight(16).max_attempts(3).build();
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    policy: Policy,
    models: Option<Models>,
    hasher: Option<Hasher>,
    seed: u64,
    #[cfg(feature = "redis")]
    prefix: String,
    #[cfg(feature = "redis")]
    secret: String,
}

impl Builder {
    pub(crate) fn new() -> Self {
        // No SDK stands behind these calls to time out or to send them again, so none is turned away.
        let policy = Policy {
            max_queued_calls: usize::MAX,
            max_queued_bytes: u64::MAX,
            assumed_patience: LONGEST_DEADLINE,
            ..Policy::default()
        };
        Self {
            policy,
            models: None,
            hasher: None,
            seed: RandomState::new().hash_one(()),
            #[cfg(feature = "redis")]
            prefix: "paceline".into(),
            #[cfg(feature = "redis")]
            secret: String::new(),
        }
    }

    /// For a call's queueing and retrying together. The default, and the most, is a day. Unless this is set, a
    /// call that only fails is given up at its first try after ten minutes.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.policy
            .effort
            .iter_mut()
            .for_each(|effort| effort.deadline = Some(deadline.min(LONGEST_DEADLINE)));
        self
    }

    /// How often a call may be sent: at least once. By default, attempts last as long as the deadline.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.policy.effort.iter_mut().for_each(|effort| effort.attempts = Some(attempts.max(1)));
        self
    }

    /// Calls in flight for each organization: no cap by default, and at least one.
    pub fn max_in_flight(mut self, calls: u32) -> Self {
        self.policy.max_in_flight = Some(calls.max(1));
        self
    }

    /// Your own ceiling for each pool. Where the API states a lower limit, that holds.
    pub fn requests_per_minute(mut self, most: u64) -> Self {
        self.policy.ceilings.requests_per_minute = NonZeroU64::new(most.max(1));
        self
    }

    /// A ceiling, like [`Builder::requests_per_minute`].
    pub fn input_tokens_per_minute(mut self, most: u64) -> Self {
        self.policy.ceilings.input_tokens_per_minute = NonZeroU64::new(most.max(1));
        self
    }

    /// A ceiling, like [`Builder::requests_per_minute`].
    pub fn output_tokens_per_minute(mut self, most: u64) -> Self {
        self.policy.ceilings.output_tokens_per_minute = NonZeroU64::new(most.max(1));
        self
    }

    /// Has the layers add cache breakpoints where the traffic shows that they pay. A permit's holder sends its own
    /// body, which is left alone.
    pub fn auto_cache(mut self, is_on: bool) -> Self {
        self.policy.auto_cache = is_on;
        self
    }

    /// Replaces every setting above with a whole policy, such as a gateway has.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self
    }

    /// A model table with additions or corrections.
    pub fn models(mut self, models: Models) -> Self {
        self.models = Some(models);
        self
    }

    /// What keys and prompts are known by. By default its secret is random, and lasts for this run.
    pub fn hasher(mut self, hasher: Hasher) -> Self {
        self.hasher = Some(hasher);
        self
    }

    /// Makes its jitter the same in every run.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// A governor for this process alone.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn build(self) -> Governor {
        let keys = RandomState::new();
        let secret = std::array::from_fn(|index| keys.hash_one(index) as u8);
        let hasher = self.hasher.unwrap_or(Hasher::new(secret));
        Governor(Inner::start(self.policy, self.models.unwrap_or_default(), hasher, self.seed))
    }
}

#[cfg(feature = "redis")]
impl Builder {
    /// Sets a fleet's keys apart in Redis. The default is `paceline`, as for a gateway.
    pub fn redis_prefix(mut self, prefix: &str) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// The same on all nodes. With one, a reader of Redis cannot confirm a guessed prompt from its hash.
    pub fn redis_secret(mut self, secret: &str) -> Self {
        self.secret = secret.into();
        self
    }

    /// A governor that shares the quota with every governor and gateway on the same Redis or Valkey. The URL
    /// is one that `paceline serve --redis` takes, and `node_name` is what `paceline status` shows.
    ///
    /// ```
    /// # async fn example() -> Result<(), paceline_governor::StoreError> {
    /// let governor = paceline_governor::Governor::builder().join("redis://127.0.0.1", "worker-1").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If a setting must change, such as the URL or its password. A Redis that does not answer is no error:
    /// calls go on, it is tried again until it does, and [`Governor::is_degraded`] is true meanwhile.
    pub async fn join(self, url: &str, node_name: &str) -> Result<Governor, crate::StoreError> {
        let store = crate::Store::redis(url, &self.prefix)?;
        let hasher = Hasher::for_fleet(&self.prefix, &self.secret);
        let governor = self.hasher(hasher).build();
        governor.join(store, node_name).await?;
        Ok(governor)
    }
}
