//! Requests that a direct call has shown to be larger than a whole rate limit. Message Batches has no such limit.

use std::{collections::HashSet, mem};

#[derive(Default)]
pub struct Oversize {
    /// Something will still submit them.
    pub is_taking: bool,
    known: HashSet<u32>,
    returned: Vec<u32>,
}

impl Oversize {
    /// Gives whether it will be submitted. One that has come back from Message Batches before is an error.
    pub fn offer(&mut self, row: u32) -> bool {
        let is_taken = self.is_taking && self.known.insert(row);
        self.returned.extend(is_taken.then_some(row));
        is_taken
    }

    pub fn take_returned(&mut self) -> Vec<u32> {
        mem::take(&mut self.returned)
    }

    pub fn contains(&self, row: u32) -> bool {
        self.known.contains(&row)
    }
}
