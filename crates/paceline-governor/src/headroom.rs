use http::HeaderMap;
use paceline_core::Reading;

/// What a reply says is left of each budget: remaining ÷ limit, from 0 to 1. A budget that it does not
/// state is `None`. This needs no [`Governor`](crate::Governor) and no runtime.
///
/// ```
/// let mut headers = http::HeaderMap::new();
/// headers.insert("anthropic-ratelimit-input-tokens-limit", 200_000.into());
/// headers.insert("anthropic-ratelimit-input-tokens-remaining", 50_000.into());
///
/// let headroom = paceline_governor::Headroom::of(&headers);
/// assert_eq!((headroom.requests, headroom.lowest()), (None, Some(0.25)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Headroom {
    /// Of the requests a minute.
    pub requests: Option<f64>,
    /// Of the input tokens a minute.
    pub input_tokens: Option<f64>,
    /// Of the output tokens a minute.
    pub output_tokens: Option<f64>,
    /// Of a limit on input and output together, such as a workspace's.
    pub tokens: Option<f64>,
}

impl Headroom {
    /// Reads a reply's headers.
    pub fn of(headers: &HeaderMap) -> Self {
        let readings = paceline_claude::read_budgets(headers, false);
        let [requests, input_tokens, output_tokens, tokens] = readings.each_ref().map(Reading::headroom);
        Self { requests, input_tokens, output_tokens, tokens }
    }

    /// The headroom of the budget that is nearest to running out.
    pub fn lowest(&self) -> Option<f64> {
        [self.requests, self.input_tokens, self.output_tokens, self.tokens]
            .into_iter()
            .flatten()
            .reduce(f64::min)
    }
}
