//! Whether a trace's count of input includes what was read from the cache and written to it. The API's does not,
//! and most other tools' does.

use anyhow::{Result, bail};
use clap::ValueEnum;

/// What the count of input includes of the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum InputIncludes {
    #[value(name = "no-cache")]
    Nothing,
    #[value(name = "cache-reads")]
    Reads,
    #[value(name = "all-cache")]
    ReadsAndWrites,
}

/// One call's counts, as the file has them.
#[derive(Clone, Copy)]
pub(super) struct Counts {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub written_for_hour: u64,
    pub output: u64,
    pub total: Option<u64>,
    /// By the names of its columns, if those show it.
    pub convention: Option<InputIncludes>,
}

impl Counts {
    /// All that counts against the input limit.
    pub fn charged_input(&self, includes: InputIncludes) -> u64 {
        match includes {
            InputIncludes::Nothing => self.input + self.cache_write,
            InputIncludes::Reads => self.input - self.cache_read + self.cache_write,
            InputIncludes::ReadsAndWrites => self.input - self.cache_read,
        }
    }

    fn most_included(&self) -> InputIncludes {
        match self.input.checked_sub(self.cache_read) {
            None => InputIncludes::Nothing,
            Some(rest) if rest < self.cache_write => InputIncludes::Reads,
            Some(_) => InputIncludes::ReadsAndWrites,
        }
    }

    /// A total may contradict the columns' names.
    fn likely_included(&self) -> Option<InputIncludes> {
        let is_total_without_cache = self.total == Some(self.input + self.output);
        let is_total_with_cache =
            self.total == Some(self.input + self.output + self.cache_read + self.cache_write);
        match self.convention {
            Some(InputIncludes::ReadsAndWrites) if is_total_with_cache => None,
            Some(InputIncludes::Nothing) if is_total_without_cache => None,
            None if is_total_without_cache => Some(InputIncludes::ReadsAndWrites),
            convention => convention,
        }
    }
}

/// `None` if no call used the cache.
pub(super) fn decide(calls: &[Counts], stated: Option<InputIncludes>) -> Result<Option<InputIncludes>> {
    let cached = || calls.iter().filter(|call| call.cache_read + call.cache_write > 0);
    let Some(most) = cached().map(Counts::most_included).min() else { return Ok(None) };
    let likely = cached().map(Counts::likely_included).reduce(|a, b| a.filter(|_| a == b)).flatten();
    let has_reads = cached().any(|call| call.cache_read > 0);
    let odd = cached().filter(|call| Some(call.most_included()) < likely).count();
    Ok(Some(match (stated, likely) {
        (None, _) if odd > 0 && 2 * odd < cached().count() => bail!(
            "its count of input should include the cache, but is too small for that in {odd} of its calls; \
             remove those, or add --input-includes no-cache"
        ),
        (Some(stated), _) if stated > most => {
            bail!("some calls have less input than --input-includes says that it includes")
        }
        (Some(stated), _) => stated,
        _ if most == InputIncludes::Nothing || (most == InputIncludes::Reads && !has_reads) => {
            InputIncludes::Nothing
        }
        (None, Some(likely)) => likely.min(most),
        (None, None) => bail!(
            "its count of input may or may not include the cache, since tools differ in that; \
             add --input-includes no-cache, or --input-includes all-cache"
        ),
    }))
}

impl InputIncludes {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Nothing => " Cache reads and writes are taken to come on top of the input.",
            Self::Reads => " The input is taken to include cache reads, but not writes.",
            Self::ReadsAndWrites => " The input is taken to include cache reads and writes.",
        }
    }
}
