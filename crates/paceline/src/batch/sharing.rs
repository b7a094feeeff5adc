//! The prefixes that a file's requests share: where each should have cache breakpoints, and the order that keeps
//! them warm. It is a tree of digests.

use std::iter::successors;

use foldhash::HashMap;
use paceline_core::{Digest, Outline};

/// They take about 40 bytes each. Later prefixes are not followed.
const MOST_PREFIXES: usize = 1_000_000;
const MOST_BREAKPOINTS: usize = 4;

struct Node {
    parent: Option<u32>,
    place: u32,
    requests: u32,
}

#[derive(Default)]
pub struct Sharing {
    /// In the order of their first requests.
    nodes: Vec<Node>,
    by_digest: HashMap<Digest, u32>,
    /// The longest prefix of each row, as far as the last row that has one.
    leaves: Vec<Option<u32>>,
    rows: usize,
}

/// What breakpoints would change, in tokens.
#[derive(Clone, Copy, Default)]
pub struct Shared {
    pub read: u64,
    /// By the earlier request that had them first.
    pub written: u64,
}

impl Sharing {
    /// Takes the next row. One with breakpoints of its own is left as it is.
    pub fn add(&mut self, outline: Option<&Outline>, cache_minimum: u32) -> Shared {
        let places =
            outline.filter(|outline| !outline.has_breakpoints()).map_or(&[][..], |outline| &outline.0);
        let mut parent = None;
        let mut read = 0.0;
        let mut read_before = 0.0;
        for place in places.iter().filter(|place| place.can_mark) {
            if self.nodes.len() == MOST_PREFIXES && !self.by_digest.contains_key(&place.digest) {
                break;
            }
            let index = *self.by_digest.entry(place.digest).or_insert_with(|| {
                self.nodes.push(Node { parent, place: place.number, requests: 0 });
                self.nodes.len() as u32 - 1
            });
            let node = &mut self.nodes[index as usize];
            node.requests += 1;
            if place.tokens >= f64::from(cache_minimum) {
                read = if node.requests > 1 { place.tokens } else { read };
                read_before = if node.requests > 2 { place.tokens } else { read_before };
            }
            parent = Some(index);
        }
        if parent.is_some() {
            self.leaves.resize(self.rows, None);
            self.leaves.push(parent);
        }
        self.rows += 1;
        Shared { read: read as u64, written: (read - read_before) as u64 }
    }

    /// Plans for these rows alone, and puts those that share a prefix next to each other.
    pub fn arrange(&mut self, rows: &mut [u32]) {
        // Sorting takes more memory than all else that is kept of a row.
        if self.nodes.is_empty() {
            return;
        }
        self.by_digest = HashMap::default();
        self.nodes.iter_mut().for_each(|node| node.requests = 0);
        for &row in rows.iter() {
            let path: Vec<_> = self.path(row as usize).collect();
            path.into_iter().for_each(|index| self.nodes[index as usize].requests += 1);
        }
        rows.sort_by_cached_key(|&row| self.order_of(row));
    }

    /// Rows that share nothing keep the file's order.
    pub fn order_of(&self, row: u32) -> (Vec<u32>, u32) {
        let mut forks = self.forks(row as usize);
        forks.reverse();
        (forks, row)
    }

    /// The places of a row's breakpoints.
    pub fn places(&self, row: usize) -> Vec<u32> {
        let deepest = self.forks(row).into_iter().take(MOST_BREAKPOINTS);
        deepest.map(|index| self.nodes[index as usize].place).collect()
    }

    /// The shared prefixes after which some other request parts from this one, longest first.
    fn forks(&self, row: usize) -> Vec<u32> {
        let mut sharers = 1;
        let is_fork = |&index: &u32| {
            let requests = self.nodes[index as usize].requests;
            requests > std::mem::replace(&mut sharers, requests)
        };
        self.path(row).filter(is_fork).collect()
    }

    fn path(&self, row: usize) -> impl Iterator<Item = u32> {
        successors(self.leaves.get(row).copied().flatten(), |&index| self.nodes[index as usize].parent)
    }
}
