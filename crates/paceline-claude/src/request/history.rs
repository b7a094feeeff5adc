//! Agents send their whole history again on every turn, so a message that has been read once is only recognised.
//!
//! A message is looked up by the one before it and by its first bytes. That gives its length, and a hash of that
//! many bytes proves it, so its end need not be searched for.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use twox_hash::XxHash3_128;

use super::{message::Message, prefixes::Transcript};
use crate::{
    json::{Json, KnownItems},
    models::Profile,
};

/// A shorter body is read about as quickly as it is looked up.
const SHORTEST_BODY: usize = 16 << 10;
/// Far enough to include the id of a tool call or of its result.
const FIRST_BYTES: usize = 128;
/// In each of two generations, which then take about 35 MB together.
const MOST_BLOCKS: usize = 30_000;

#[derive(Clone)]
struct Known {
    length: usize,
    hash: u128,
    message: Arc<Message>,
}

/// What is not used while a generation fills is forgotten when the next has filled.
#[derive(Default)]
struct Generations {
    new: HashMap<u128, Known>,
    new_blocks: usize,
    old: HashMap<u128, Known>,
}

impl Generations {
    fn get(&mut self, key: u128) -> Option<Known> {
        if let Some(known) = self.old.remove(&key) {
            self.insert(key, known);
        }
        self.new.get(&key).cloned()
    }

    fn insert(&mut self, key: u128, known: Known) {
        let blocks = known.message.blocks.len().max(1);
        if blocks > MOST_BLOCKS {
            return;
        }
        if self.new_blocks + blocks > MOST_BLOCKS {
            self.old = std::mem::take(&mut self.new);
            self.new_blocks = 0;
        }
        self.new_blocks += blocks;
        self.old.remove(&key);
        self.new.insert(key, known);
    }
}

/// The messages that have been read lately. It keeps sizes and hashes, and no text.
pub struct Histories {
    /// Random, so that no caller can make its message pass for another's.
    seed: u64,
    generations: Mutex<Generations>,
}

impl Histories {
    pub fn new(seed: u64) -> Self {
        Self { seed, generations: Mutex::default() }
    }

    fn generations(&self) -> MutexGuard<'_, Generations> {
        self.generations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn hash(&self, text: &[u8]) -> u128 {
        XxHash3_128::oneshot_with_seed(self.seed, text)
    }
}

struct Item<'a> {
    text: &'a str,
    key: u128,
    hash: u128,
    known: Option<Arc<Message>>,
}

/// The messages of one body, as its parser comes to them.
pub(super) struct Recognition<'a> {
    histories: Option<&'a Histories>,
    items: Vec<Item<'a>>,
    /// That of the item which is being parsed.
    key: u128,
}

impl<'a> Recognition<'a> {
    pub fn new(histories: Option<&'a Histories>, body: &[u8]) -> Self {
        Self { histories: histories.filter(|_| body.len() >= SHORTEST_BODY), items: Vec::new(), key: 0 }
    }

    /// Reads the request's messages that were not recognised, and keeps them for the next time.
    pub fn messages(&self, request: &Json, profile: Profile, scratch: &mut Transcript) -> Vec<Arc<Message>> {
        let mut read = |message: &Json| Arc::new(Message::read(message, profile, scratch));
        let (Json::List(parsed), Some(histories)) = (&request["messages"], self.histories) else {
            return request["messages"].items().iter().map(read).collect();
        };
        let message = |(item, parsed): (&Item, &Json)| {
            let message = match &item.known {
                Some(known) if known.profile == profile => return known.clone(),
                Some(_) => read(&Json::parse(item.text.as_bytes())),
                None => read(parsed),
            };
            // Only an object's end is certain from its own bytes. A single message is no history yet.
            if item.text.starts_with('{') && self.items.len() > 1 {
                let known = Known { length: item.text.len(), hash: item.hash, message: message.clone() };
                histories.generations().insert(item.key, known);
            }
            message
        };
        self.items.iter().zip(parsed).map(message).collect()
    }

    /// Where each message is in the body.
    pub fn spans(&self, body: &[u8]) -> Vec<Range<usize>> {
        let span = |item: &Item| {
            let start = item.text.as_ptr().addr() - body.as_ptr().addr();
            start..start + item.text.len()
        };
        self.items.iter().map(span).collect()
    }
}

impl<'a> KnownItems<'a> for Recognition<'a> {
    fn begin(&mut self) {
        self.items.clear();
    }

    fn skip(&mut self, rest: &'a str) -> Option<&'a str> {
        let histories = self.histories?;
        let before = self.items.last().map_or(0, |item| item.hash);
        self.key = before.rotate_left(1) ^ histories.hash(&rest.as_bytes()[..rest.len().min(FIRST_BYTES)]);
        let Known { length, hash, message } = histories.generations().get(self.key)?;
        let text = rest.get(..length).filter(|text| histories.hash(text.as_bytes()) == hash)?;
        self.items.push(Item { text, key: self.key, hash, known: Some(message) });
        Some(text)
    }

    fn on_parsed(&mut self, text: &'a str) {
        let hash = self.histories.map_or(0, |histories| histories.hash(text.as_bytes()));
        self.items.push(Item { text, key: self.key, hash, known: None });
    }
}
