//! Some requests that go to Message Batches together, and the ids by which their results come back.

use http::HeaderMap;
use paceline_claude::{Hasher, Models, read_layout};
use paceline_core::{Marker, SHORT_LIFETIME};
use serde::{Deserialize, Serialize};

use super::api::KnownBatch;
use crate::batch::{
    input::{Input, Job},
    object::Object,
};

const LONGEST_ID: usize = 64;
const OUR_IDS: &str = "paceline-";

#[derive(Serialize, Deserialize)]
pub struct Submission {
    /// The API's. `None` while its answer is missing.
    pub id: Option<String>,
    /// It is in the id of the first request, so that the results show whose batch this is.
    pub token: String,
    /// The workspace's newest batch before this one.
    #[serde(rename = "landmark")]
    pub newest_before: Option<KnownBatch>,
    /// The requests' places in the order of their ids, which sorting the file does not change.
    pub ranks: Vec<u32>,
    /// The ids that were replaced, by the number in their replacements.
    renamed: Vec<String>,
    pub has_markers: bool,
    /// By us.
    pub is_cancelled: bool,
}

impl Submission {
    pub fn rows<'a>(&'a self, input: &'a Input) -> impl Iterator<Item = u32> + 'a {
        self.ranks.iter().map(|&rank| input.row_at_rank(rank))
    }

    /// `None` unless we made that id up for this submission.
    pub fn renamed_id(&self, custom_id: &str) -> Option<&str> {
        let number: usize = custom_id.strip_prefix(&self.token)?.parse().ok()?;
        self.renamed.get(number).map(String::as_str)
    }
}

/// A submission whose body is being written.
pub struct Draft {
    submission: Submission,
    body: Vec<u8>,
}

impl Draft {
    pub fn new(newest_before: Option<KnownBatch>) -> Self {
        let token = format!("{OUR_IDS}{:016x}-", fastrand::u64(..));
        let submission = Submission {
            id: None,
            token,
            newest_before,
            ranks: Default::default(),
            renamed: Default::default(),
            has_markers: false,
            is_cancelled: false,
        };
        Self { submission, body: br#"{"requests":["#.into() }
    }

    /// Gives false if Message Batches cannot take it. `places` are those of its cache breakpoints.
    pub fn add(&mut self, job: Job, rank: u32, places: &[u32], models: &Models) -> bool {
        let Some(params) = params_of(&job.body) else { return false };
        let Submission { token, ranks, renamed, has_markers, .. } = &mut self.submission;
        let id = match is_allowed(&job.id) && !ranks.is_empty() {
            true => job.id,
            false => {
                renamed.push(job.id);
                format!("{token}{}", renamed.len() - 1)
            }
        };
        let marked = with_markers(params.as_bytes(), places, models);
        *has_markers |= marked.is_some();
        let comma = if ranks.is_empty() { "" } else { "," };
        self.body.extend(format!(r#"{comma}{{"custom_id":"{id}","params":"#).bytes());
        self.body.extend(marked.unwrap_or(params.into()));
        self.body.push(b'}');
        ranks.push(rank);
        true
    }

    /// `None` if it has no request.
    pub fn finish(mut self) -> Option<(Submission, Vec<u8>)> {
        self.body.extend(b"]}");
        (!self.submission.ranks.is_empty()).then_some((self.submission, self.body))
    }
}

fn is_allowed(id: &str) -> bool {
    let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    is_plain && id.len() <= LONGEST_ID && !id.starts_with(OUR_IDS)
}

fn params_of(body: &str) -> Option<String> {
    let mut request = Object::parse(body)?;
    request.remove("custom_id");
    request.remove("stream");
    if request.json("speed") == Some(r#""standard""#) {
        request.remove("speed");
    }
    let is_set = |name| request.json(name).is_some_and(|json| json != "null");
    let is_direct_only = is_set("speed") || is_set("thread") || request.get("max_tokens") == Some(0);
    (!is_direct_only).then(|| request.to_string())
}

/// Requests that share a prefix stand together, so the short lifetime is enough. It also pays at the lowest hit rate
/// that the API states, which the long one does not.
fn with_markers(params: &[u8], places: &[u32], models: &Models) -> Option<Vec<u8>> {
    let hasher = places.first().map(|_| Hasher::new([0; 32]))?;
    let layout = read_layout(params, &HeaderMap::new(), models, &hasher)?.1?;
    let wanted: Vec<_> = places.iter().map(|&number| Marker { number, lifetime: SHORT_LIFETIME }).collect();
    let markers = layout.outline.fit(&wanted);
    Some(layout.mark(params, &markers, &hasher)?.0.apply(params))
}
