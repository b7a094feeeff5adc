//! What the admin port reads from the journal, for the dashboard and for commands on other hosts.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use paceline_claude::Models;
use paceline_journal::{Letter, Period, Reader, now_ms};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Mutex;

use crate::analysis::{diagnose, usage};

const LETTERS_SHOWN: usize = 8;
const TENANTS_SHOWN: usize = 50;
/// With as many again for the busy spells, reading these takes under a second.
const MOST_ATTEMPTS_READ: u64 = 50_000;
const LEAST_REST: Duration = Duration::from_secs(1);
/// However many pages show a period, reading it takes at most a twentieth of one core.
const REST_PER_WORK: u32 = 20;
const PERIODS_KEPT: usize = 32;

#[derive(Clone, Copy)]
pub enum Topic {
    Overview,
    Diagnosis,
    Usage,
    Letters,
}

#[derive(Debug, thiserror::Error)]
#[error("the question is not one that this version knows")]
pub struct UnknownQuestion;

/// The dashboard's period: the last so long, or one with both ends.
#[derive(Deserialize)]
#[serde(untagged)]
enum Shown {
    Last { last_ms: u64 },
    Between(Period),
}

/// Asks for the newest open letters whose id is lower than `before`.
#[derive(Serialize, Deserialize)]
pub struct LetterQuestion {
    pub before: i64,
    pub limit: usize,
}

/// Each overview by its question, with the time until which it is good.
type Overviews = HashMap<String, (Bytes, Instant)>;

pub struct Findings {
    journal: PathBuf,
    overviews: Arc<Mutex<Overviews>>,
}

impl Findings {
    pub fn new(journal: PathBuf) -> Self {
        Self { journal, overviews: Arc::default() }
    }

    /// The question and the answer are JSON.
    pub async fn answer(&self, topic: Topic, question: String, models: Arc<Models>) -> Result<Bytes> {
        let journal = self.journal.clone();
        // The reading owns the lock, so a visitor who leaves early cannot set off a second one.
        let mut overviews = self.overviews.clone().lock_owned().await;
        let read = move || {
            let began = Instant::now();
            overviews.retain(|_, (_, good_until)| began < *good_until);
            let is_overview = matches!(topic, Topic::Overview);
            if let Some((answer, _)) = overviews.get(&question).filter(|_| is_overview) {
                return Ok(answer.clone());
            }
            let answer = Bytes::from(read(&journal, topic, &question, models)?);
            if is_overview && overviews.len() < PERIODS_KEPT {
                let rest = LEAST_REST.max(began.elapsed() * REST_PER_WORK);
                overviews.insert(question, (answer.clone(), Instant::now() + rest));
            }
            Ok(answer)
        };
        tokio::task::spawn_blocking(read).await?
    }
}

fn read(journal: &Path, topic: Topic, question: &str, models: Arc<Models>) -> Result<Vec<u8>> {
    ensure!(!journal.as_os_str().is_empty(), "the journal is turned off");
    let readers = &[Reader::open(journal)?];
    let answer = match topic {
        Topic::Overview => serde_json::to_vec(&overview(
            readers,
            serde_json::from_str(question).context(UnknownQuestion)?,
            models,
        )?),
        Topic::Diagnosis => {
            let question: diagnose::Question = serde_json::from_str(question).context(UnknownQuestion)?;
            serde_json::to_vec(&question.answer(readers, models, u64::MAX)?)
        }
        Topic::Usage => {
            let question: usage::Question = serde_json::from_str(question).context(UnknownQuestion)?;
            serde_json::to_vec(&question.answer(readers, &models)?)
        }
        Topic::Letters => {
            let LetterQuestion { before, limit } = serde_json::from_str(question).context(UnknownQuestion)?;
            serde_json::to_vec(&letters(&readers[0], before, limit)?)
        }
    };
    Ok(answer?)
}

fn overview(readers: &[Reader; 1], shown: Shown, models: Arc<Models>) -> Result<impl Serialize> {
    let period = match shown {
        Shown::Last { last_ms } => Period::since(now_ms().saturating_sub(last_ms)),
        Shown::Between(period) => period.within(Period::ALL),
    };
    let usage = usage::Question { period, tenant: None, by: vec![usage::Grouping::Tenant] }
        .answer(readers, &models)?;
    let diagnosis = diagnose::Question { period, tenant: None, p95_wait_seconds: None }.answer(
        readers,
        models,
        MOST_ATTEMPTS_READ,
    )?;
    let tenants: Vec<_> = usage.rows.iter().take(TENANTS_SHOWN).map(|row| usage.describe(row)).collect();
    Ok(json!({
        "diagnosis": diagnosis,
        "total": usage.describe(&usage.total()),
        "tenants": tenants,
        "tenants_left_out": usage.rows.len() - tenants.len(),
        "letters": letters(&readers[0], i64::MAX, LETTERS_SHOWN)?,
    }))
}

/// Without the errors' words, which may name the organization, and without the paths of batches' files.
fn letters(reader: &Reader, before: i64, limit: usize) -> Result<Vec<Letter>> {
    let mut letters = reader.letters_before(before, limit)?;
    for letter in &mut letters {
        if let Some(source) = &mut letter.source {
            source.file = source.file.rsplit('/').next().unwrap_or_default().into();
        }
        for step in &mut letter.history {
            step.message = None;
            step.source = None;
        }
    }
    Ok(letters)
}
