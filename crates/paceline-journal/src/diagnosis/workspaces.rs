//! Which workspaces' own limits held or refused calls. Each has limits of its own, so their figures are never added.

use std::collections::BTreeMap;

use paceline_core::{Cause, Dimension, Fate, Record};

use super::masked;
use crate::text::{count, number};

const MOST_WORKSPACES: usize = 1_000;
const SHOWN: usize = 5;

#[derive(Clone, Copy, Debug, Default)]
struct Workspace {
    held_or_refused: u64,
    token_limit: Option<u64>,
}

#[derive(Debug, Default)]
pub(super) struct Workspaces(BTreeMap<String, Workspace>);

impl Workspaces {
    pub fn add(&mut self, Record { attempt, details, .. }: &Record) {
        let was_bound =
            attempt.waited_for == Some(Cause::Workspace) || attempt.fate == Fate::Failed(Cause::Workspace);
        let token_limit = attempt.readings[Dimension::Tokens as usize].limit;
        // The line may have been held by another workspace's limit.
        if !was_bound || (token_limit.is_none() && attempt.fate != Fate::Failed(Cause::Workspace)) {
            return;
        }
        let name = details.workspace_id.clone().unwrap_or_else(|| masked("workspace", attempt.workspace));
        if self.0.len() < MOST_WORKSPACES || self.0.contains_key(&name) {
            let workspace = self.0.entry(name).or_default();
            workspace.held_or_refused += 1;
            workspace.token_limit = token_limit.or(workspace.token_limit);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn worst_first(&self) -> Vec<(&String, &Workspace)> {
        let mut workspaces: Vec<_> = self.0.iter().collect();
        workspaces.sort_by_key(|(_, workspace)| std::cmp::Reverse(workspace.held_or_refused));
        workspaces
    }

    /// Of the one that was bound most often.
    pub fn token_limit(&self) -> Option<f64> {
        self.worst_first().first()?.1.token_limit.map(|limit| limit as f64)
    }

    pub fn evidence(&self) -> Vec<String> {
        let describe = |(name, workspace): (&String, &Workspace)| {
            let limit =
                workspace.token_limit.map(|limit| format!(" of {} tokens a minute", number(limit as f64)));
            let attempts = count(workspace.held_or_refused, "attempt");
            format!(
                "The workspace {name} had {attempts} held or refused by its own limit{}.",
                limit.unwrap_or_default()
            )
        };
        self.worst_first().into_iter().take(SHOWN).map(describe).collect()
    }
}
