//! Looks for a submission whose answer was lost. The API's list shows only sizes and times, so a batch that matches is
//! taken for ours once its results prove it.

use std::collections::HashSet;

use super::{
    api::{Api, RemoteError},
    submission::Submission,
};
use crate::batch::result_line::ResultLine;

pub enum Finding {
    Found(String),
    /// These match, and have no results yet.
    Running(Vec<String>),
    /// Those that matched were other people's.
    OnlyForeign,
    Nothing,
}

#[derive(Default)]
pub struct Search {
    /// A submission's token, and a batch that matched and was not it. That may still be another of ours.
    foreign: HashSet<(String, String)>,
}

impl Search {
    pub async fn look_for(
        &mut self,
        api: &Api,
        lost: &Submission,
        all: &[Submission],
    ) -> Result<Finding, RemoteError> {
        let mut candidates = api.created_after(lost.newest_before.as_ref()).await?;
        let is_known = |id: &String| all.iter().any(|other| other.id.as_ref() == Some(id));
        candidates.retain(|it| {
            it.requests() == lost.ranks.len()
                && !is_known(&it.id)
                && !self.foreign.contains(&(lost.token.clone(), it.id.clone()))
        });
        if candidates.is_empty() {
            return Ok(Finding::Nothing);
        }
        let mut running = Vec::new();
        for candidate in candidates {
            if !candidate.has_ended() {
                running.push(candidate.id);
            } else if is_made_of(api, &candidate.id, lost).await? {
                return Ok(Finding::Found(candidate.id));
            } else {
                self.foreign.insert((lost.token.clone(), candidate.id));
            }
        }
        Ok(if running.is_empty() { Finding::OnlyForeign } else { Finding::Running(running) })
    }
}

/// Whether an ended batch is this submission.
async fn is_made_of(api: &Api, id: &str, submission: &Submission) -> Result<bool, RemoteError> {
    let mut lines = api.results(id).await?;
    let mut read = 0;
    while let Some(line) = lines.next().await? {
        let Ok(ResultLine { custom_id, .. }) = serde_json::from_slice(&line) else { continue };
        if submission.renamed_id(&custom_id).is_some() {
            return Ok(true);
        }
        read += 1;
    }
    match read == submission.ranks.len() {
        true => Ok(false),
        false => Err(RemoteError::Unanswered("the results broke off".into())),
    }
}
