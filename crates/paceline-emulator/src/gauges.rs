//! The `anthropic-ratelimit-*` headers, as numbers and as text.

use http::{HeaderMap, HeaderName, HeaderValue, header::DATE};
use jiff::Timestamp;

use crate::{budget::Reading, settings::HeaderMode};

/// The rate-limit headers of one reply. Times are whole Unix seconds, cut short as the API cuts them.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Gauges {
    pub date: u64,
    pub requests: Gauge,
    pub input: Gauge,
    pub output: Gauge,
    /// The workspace's budget when that is the tighter one, otherwise input plus output.
    pub tokens: Gauge,
    /// Whether the headers carry `requests`.
    pub shows_requests: bool,
    /// Whether they carry the other three.
    pub shows_tokens: bool,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Gauge {
    /// Absent under [`HeaderMode::NoLimit`].
    pub limit: Option<u64>,
    /// Never negative. Tokens are rounded to the nearest 1,000.
    pub remaining: u64,
    /// When the bucket is full again; the only figure that shows debt. Absent under [`HeaderMode::NoReset`].
    pub reset: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Readings {
    pub requests: Reading,
    pub input: Reading,
    pub output: Reading,
    pub workspace: Option<Reading>,
}

impl Gauges {
    /// `epoch` is the Unix time at which the readings' clock shows zero.
    pub(crate) fn show(readings: Readings, mode: HeaderMode, epoch: u64, date: u64) -> Option<Self> {
        let gauge = |reading: Reading, remaining: f64| Gauge {
            limit: (mode != HeaderMode::NoLimit).then_some(reading.limit),
            remaining: (remaining as u64).min(reading.limit),
            reset: (mode != HeaderMode::NoReset)
                .then_some(epoch.saturating_add(reading.full_at_seconds as u64)),
        };
        let rounded = |reading: Reading| gauge(reading, (reading.level / 1_000.0).round() * 1_000.0);
        let input = rounded(readings.input);
        let output = rounded(readings.output);
        let sum = Gauge {
            limit: input.limit.zip(output.limit).map(|(input, output)| input + output),
            remaining: input.remaining + output.remaining,
            reset: input.reset.min(output.reset),
        };
        let tokens =
            readings.workspace.map(rounded).filter(|it| it.remaining <= sum.remaining).unwrap_or(sum);
        let requests = gauge(readings.requests, readings.requests.level);
        (mode != HeaderMode::None).then_some(Self {
            date,
            requests,
            input,
            output,
            tokens,
            shows_requests: mode != HeaderMode::TokensOnly,
            shows_tokens: mode != HeaderMode::RequestsOnly,
        })
    }

    /// The rate-limit headers, with the `date` that their resets are read against.
    pub fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert(DATE, time_value(self.date, "%a, %d %b %Y %H:%M:%S GMT"));
        let families = [
            ("requests", self.requests, self.shows_requests),
            ("input-tokens", self.input, self.shows_tokens),
            ("output-tokens", self.output, self.shows_tokens),
            ("tokens", self.tokens, self.shows_tokens),
        ];
        for (family, gauge, _) in families.into_iter().filter(|&(.., is_shown)| is_shown) {
            let name = |figure: &str| {
                HeaderName::try_from(format!("anthropic-ratelimit-{family}-{figure}")).expect("a valid name")
            };
            if let Some(limit) = gauge.limit {
                headers.insert(name("limit"), limit.into());
            }
            headers.insert(name("remaining"), gauge.remaining.into());
            if let Some(reset) = gauge.reset {
                headers.insert(name("reset"), time_value(reset, "%Y-%m-%dT%H:%M:%SZ"));
            }
        }
        headers
    }
}

fn time_value(unix_seconds: u64, format: &str) -> HeaderValue {
    let time = i64::try_from(unix_seconds).ok().and_then(|seconds| Timestamp::from_second(seconds).ok());
    time.unwrap_or(Timestamp::MAX).strftime(format).to_string().try_into().expect("a time is ASCII")
}
