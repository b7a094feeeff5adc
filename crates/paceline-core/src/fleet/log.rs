//! The one thing that nodes share: an ordered log. A store appends to it and reads from it in one
//! atomic step, and knows nothing of what the entries mean. This is the store in memory.

use std::{collections::VecDeque, time::Duration};

/// How much a store keeps, and how much of it one page holds.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub age: Duration,
    pub entries: usize,
    pub page: usize,
}

impl Default for Bounds {
    /// A cache entry usually lives for five minutes, and nothing else that a newcomer needs is older.
    fn default() -> Self {
        Self { age: Duration::from_secs(300), entries: 50_000, page: 2_000 }
    }
}

/// The last entry that a node has read. The default is before the first entry of any log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    /// Tells a log from the one that was there before a flush or a restart. Never zero.
    pub epoch: u64,
    /// The entry's time on the store's clock, in milliseconds.
    pub ms: u64,
    /// Entries are numbered from 1, with no gaps.
    pub sequence: u64,
}

/// A store's answer to an exchange: the entries between the cursor and the one just appended.
#[derive(Clone, Debug, PartialEq)]
pub struct Page<T> {
    /// Oldest first, each with its age on the store's clock.
    pub entries: Vec<(Duration, T)>,
    /// At the newest entry or, with `has_more`, at the last of `entries`.
    pub cursor: Cursor,
    pub has_more: bool,
    /// What followed the cursor is gone, so `entries` begin with the oldest that is kept. Never set
    /// for the default cursor.
    pub has_gap: bool,
}

#[derive(Debug)]
pub struct Log<T> {
    epoch: u64,
    bounds: Bounds,
    entries: VecDeque<(Duration, T)>,
    appended: u64,
}

impl<T: Clone> Log<T> {
    pub fn new(epoch: u64, bounds: Bounds) -> Self {
        Self { epoch, bounds, entries: VecDeque::new(), appended: 0 }
    }

    /// Reads what follows `cursor`. With an entry, then appends that and drops what is past the bounds.
    pub fn exchange(&mut self, now: Duration, cursor: Cursor, entry: Option<T>) -> Page<T> {
        let dropped = self.appended - self.entries.len() as u64;
        let is_valid = cursor.epoch == self.epoch && (dropped..=self.appended).contains(&cursor.sequence);
        let start = if is_valid { (cursor.sequence - dropped) as usize } else { 0 };
        let end = self.entries.len().min(start + self.bounds.page);
        let has_more = end < self.entries.len();
        let aged = |(at, entry): &(Duration, T)| (now.saturating_sub(*at), entry.clone());
        let entries = self.entries.range(start..end).map(aged).collect();
        let last = if entry.is_some() && !has_more { Some(end) } else { end.checked_sub(1) };
        self.appended += u64::from(entry.is_some());
        let appends = entry.is_some();
        self.entries.extend(entry.map(|entry| (now, entry)));
        let at = |last: usize| {
            let ms = self.entries[last].0.as_millis() as u64;
            let sequence = dropped + last as u64 + 1;
            Cursor { epoch: self.epoch, ms, sequence }
        };
        let page = Page {
            entries,
            cursor: last.map(at).unwrap_or_default(),
            has_more,
            has_gap: !is_valid && cursor != Cursor::default(),
        };
        while appends
            && (self.entries.len() > self.bounds.entries || self.entries[0].0 + self.bounds.age < now)
        {
            self.entries.pop_front();
        }
        page
    }

    /// Whether an exchange would bring anything new.
    pub fn has_news(&self, cursor: Cursor) -> bool {
        (cursor.epoch, cursor.sequence) != (self.epoch, self.appended)
    }
}
