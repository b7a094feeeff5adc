//! Reads chosen requests again, in any order.
//!
//! A packed file can only be read from its start. So each pass finds as many of the next requests as fit in memory.
//! In the file's own order that is one pass, which holds nothing.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;
use tokio::task::coop::consume_budget;

use super::input::{Input, Job};
use crate::files::lines::Lines;

/// For all of a run's readers together.
const HELD_BYTES: usize = 64 << 20;
/// What holding a request takes besides its body.
const JOB_BYTES: usize = 256;

pub struct Reader<'a> {
    input: &'a Input,
    lines: Lines,
    /// That of the next line.
    row: u32,
    wanted: VecDeque<u32>,
    /// What this pass has yet to find, last first.
    sought: Vec<u32>,
    held: HashMap<u32, Job>,
}

impl<'a> Reader<'a> {
    pub fn new(input: &'a Input) -> Result<Self> {
        let lines = Lines::open(&input.path)?;
        Ok(Self { input, lines, row: 0, wanted: VecDeque::new(), sought: Vec::new(), held: HashMap::new() })
    }

    pub fn extend(&mut self, rows: impl IntoIterator<Item = u32>) {
        self.wanted.extend(rows);
    }

    pub fn next_row(&self) -> Option<usize> {
        self.wanted.front().map(|&row| row as usize)
    }

    /// Lets other work go on while it reads.
    pub async fn next_job(&mut self) -> Result<Option<Job>> {
        while !self.wanted.is_empty() {
            consume_budget().await;
            if let Some(job) = self.step()? {
                return Ok(Some(job));
            }
        }
        Ok(None)
    }

    /// Reads at most one line. `None` if the next request has not come up yet.
    pub fn step(&mut self) -> Result<Option<Job>> {
        let Some(&next) = self.wanted.front() else { return Ok(None) };
        if !self.held.contains_key(&next) {
            if self.sought.is_empty() {
                self.begin_pass()?;
            }
            let line = self.lines.next();
            if let Some(row) = self.sought.pop_if(|row| *row == self.row) {
                self.held.insert(row, self.input.job(row as usize, line)?);
            }
            self.row += 1;
        }
        Ok(self.held.remove(&next).inspect(|_| _ = self.wanted.pop_front()))
    }

    fn begin_pass(&mut self) -> Result<()> {
        let room = HELD_BYTES / self.input.pools.len();
        let mut bytes = 0;
        for &row in &self.wanted {
            self.sought.push(row);
            bytes += self.input.bytes_of(row as usize) + JOB_BYTES;
            if bytes >= room {
                break;
            }
        }
        self.sought.sort_unstable_by(|a, b| b.cmp(a));
        if self.sought.last().is_some_and(|&first| first < self.row) {
            self.lines = Lines::open(&self.input.path)?;
            self.row = 0;
        }
        Ok(())
    }
}
