//! A map that forgets its least recently changed entries, so that callers cannot fill the memory.

use lru::LruCache;

use crate::Digest;

#[derive(Debug)]
pub(crate) struct Recent<V> {
    entries: LruCache<Digest, V>,
    capacity: usize,
}

impl<V: Default> Recent<V> {
    pub fn new(capacity: usize) -> Self {
        // Unbounded, because the bounded constructor allocates the whole capacity at once.
        Self { entries: LruCache::unbounded(), capacity }
    }

    pub fn get(&self, key: Digest) -> Option<&V> {
        self.entries.peek(&key)
    }

    pub fn get_mut(&mut self, key: Digest) -> Option<&mut V> {
        self.entries.get_mut(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Digest, &V)> {
        self.entries.iter()
    }

    pub fn entry(&mut self, key: Digest) -> &mut V {
        if self.entries.len() >= self.capacity && !self.entries.contains(&key) {
            self.entries.pop_lru();
        }
        self.entries.get_or_insert_mut(key, V::default)
    }
}
