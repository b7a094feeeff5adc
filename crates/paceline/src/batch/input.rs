//! The file of requests, checked whole. Some 50 bytes of each request are kept, and the rest is read again
//! when its turn comes.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use paceline_claude::Models;
use paceline_core::{Outline, Request};
use paceline_journal::text::printable;
use serde_json::Value;

use crate::files::lines::{Line, Lines, name_of};

const MOST_PROBLEMS: usize = 10;
const LONGEST_ID: usize = 1_024;
/// Each pool is read by itself, so that a slow one holds no other back. Further pools share the last lane.
const MOST_LANES: usize = 8;

type Hash = [u8; 16];

struct Row {
    id: Hash,
    /// Enough of a hash of id and body to notice an edit during the run.
    check: u32,
    line: u32,
    bytes: u32,
    lane: u8,
    demand: Demand,
}

/// What a request is expected to take.
#[derive(Clone, Copy)]
pub struct Demand {
    pub prompt: u32,
    pub counted_input: u32,
    pub max_tokens: u32,
    /// In US dollars, sent directly. Zero if its model has no price.
    pub most_cost: f32,
}

/// Sees each request once, with its line and, if asked for, its places for breakpoints.
type Visitor<'a> = &'a mut dyn FnMut(u64, &Request, Option<&Outline>) -> Demand;

pub struct Input {
    pub path: PathBuf,
    /// Fit for a terminal.
    pub name: String,
    /// Of the ids and bodies, whatever their order and however the file was saved. Markers store it.
    pub digest: u128,
    pub pools: Vec<Arc<str>>,
    rows: Vec<Row>,
    /// Indexes of `rows`.
    by_id: Vec<u32>,
}

/// A request that is ready to be sent.
pub struct Job {
    /// Its place among the requests, from 0.
    pub row: usize,
    pub line: u64,
    pub id: String,
    pub body: String,
}

impl Input {
    pub fn check(path: &Path, models: &Models, wants_outlines: bool, visit: Visitor) -> Result<Self> {
        let name = name_of(path);
        ensure!(
            path != Path::new("-") && fs::metadata(path).map_or(true, |file| file.is_file()),
            "{name} is not a regular file; a batch is read more than once, so save it as one"
        );
        let mut input = Self {
            path: path.into(),
            name,
            digest: 0,
            pools: Default::default(),
            rows: Default::default(),
            by_id: Default::default(),
        };
        let mut problems = vec![];
        for line in Lines::open(path)? {
            match line.and_then(|line| input.add(&line, models, wants_outlines, visit)) {
                Ok(()) => {}
                Err(problem) if problems.len() < MOST_PROBLEMS => problems.push(format!("{problem:#}")),
                Err(_) => {
                    problems.push("and more".into());
                    break;
                }
            }
        }
        input.by_id = (0..input.rows.len() as u32).collect();
        input.by_id.sort_unstable_by_key(|&row| (input.rows[row as usize].id, row));
        problems.extend(input.duplicates()?);
        ensure!(problems.is_empty(), "nothing was sent:\n  {}", printable_lines(&problems));
        Ok(input)
    }

    fn add(&mut self, line: &Line, models: &Models, wants_outlines: bool, visit: Visitor) -> Result<()> {
        let place = || format!("cannot use line {} of {}", line.number, self.name);
        let number = u32::try_from(line.number).context("the file is too long").with_context(place)?;
        let id = id_of(line, self.rows.len()).with_context(place)?;
        let (request, layout) =
            if wants_outlines { line.read_layout(models)? } else { (line.read(models)?, None) };
        let demand = visit(line.number, &request, layout.as_ref().map(|layout| &layout.outline));
        let pool = &request.model.pool;
        if self.pools.len() < MOST_LANES && !self.pools.contains(pool) {
            self.pools.push(pool.clone());
        }
        let lane = self.pools.iter().position(|known| known == pool).unwrap_or(MOST_LANES - 1) as u8;
        let whole = digest_of(&id, &line.body);
        self.digest = self.digest.wrapping_add(whole);
        self.rows.push(Row {
            id: hash(&[&id]),
            check: whole as u32,
            line: number,
            bytes: line.body.len() as u32,
            lane,
            demand,
        });
        Ok(())
    }

    fn duplicates(&self) -> Result<Vec<String>> {
        let pairs = self.by_id.windows(2).map(|pair| [pair[1], pair[0]].map(|row| &self.rows[row as usize]));
        let mut pairs: Vec<_> =
            pairs.filter(|[a, b]| a.id == b.id).map(|[a, b]| (a.line, b.line, a.id)).collect();
        pairs.sort_unstable();
        let mut lines = Lines::open(&self.path)?.flatten();
        let mut problems = Vec::new();
        for &(later, earlier, id) in pairs.iter().take(MOST_PROBLEMS) {
            // Several requests may share a line.
            let is_it = |line: &Line| {
                line.number == u64::from(later)
                    && (line.custom_id.is_null() || id_of(line, 0).is_ok_and(|it| hash(&[&it]) == id))
            };
            let id = lines.find(is_it).map(|line| line.custom_id);
            let id = id
                .filter(|id| !id.is_null())
                .map_or("the one that it gets for having none".into(), |id| id.to_string());
            problems.push(format!(
                "line {later} of {} has a duplicate custom_id: {id} is also on line {earlier}",
                self.name
            ));
        }
        problems.extend((pairs.len() > MOST_PROBLEMS).then(|| format!("{} duplicates in all", pairs.len())));
        Ok(problems)
    }

    pub fn count(&self) -> usize {
        self.rows.len()
    }

    pub fn row_of(&self, id: &str) -> Option<usize> {
        let id = hash(&[id]);
        let found = self.by_id.binary_search_by_key(&id, |&row| self.rows[row as usize].id);
        found.ok().map(|place| self.by_id[place] as usize)
    }

    /// A row's place in the order of the ids.
    pub fn rank_of(&self, row: usize) -> u32 {
        self.by_id.partition_point(|&other| self.rows[other as usize].id < self.rows[row].id) as u32
    }

    pub fn row_at_rank(&self, rank: u32) -> u32 {
        self.by_id[rank as usize]
    }

    pub fn lane_of(&self, row: usize) -> usize {
        self.rows[row].lane.into()
    }

    pub fn line_of(&self, row: usize) -> u64 {
        self.rows[row].line.into()
    }

    pub fn bytes_of(&self, row: usize) -> usize {
        self.rows[row].bytes as usize
    }

    pub fn demand_of(&self, row: usize) -> Demand {
        self.rows[row].demand
    }

    /// From what has been read again in that row's place.
    pub fn job(&self, row: usize, line: Option<Result<Line>>) -> Result<Job> {
        let expected = &self.rows[row];
        let changed = || format!("line {} of {} has changed since it was checked", expected.line, self.name);
        let line = line.transpose().with_context(changed)?.with_context(changed)?;
        let id = id_of(&line, row).with_context(changed)?;
        ensure!(digest_of(&id, &line.body) as u32 == expected.check, changed());
        Ok(Job { row, line: line.number, id, body: line.body })
    }
}

/// One without an id is named for its place among the requests, which blank lines do not move.
fn id_of(line: &Line, row: usize) -> Result<String> {
    match &line.custom_id {
        Value::Null => Ok(format!("request-{}", row + 1)),
        Value::String(id) if (1..=LONGEST_ID).contains(&id.len()) => Ok(id.clone()),
        Value::Number(id) if !id.is_f64() => Ok(id.to_string()),
        _ => bail!("its custom_id must be text of 1 to {LONGEST_ID} bytes"),
    }
}

fn digest_of(id: &str, body: &str) -> u128 {
    u128::from_le_bytes(hash(&[id, "\0", body]))
}

fn hash(parts: &[&str]) -> Hash {
    let mut hasher = blake3::Hasher::new();
    let mut hash = Hash::default();
    parts.iter().for_each(|part| _ = hasher.update(part.as_bytes()));
    hasher.finalize_xof().fill(&mut hash);
    hash
}

fn printable_lines(lines: &[String]) -> String {
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n  ")
}
