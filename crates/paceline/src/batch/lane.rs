//! One model pool's part of a run. Each is read by itself, so that a slow one holds no other back.

use super::{backlog::Backlog, reader::Reader};

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub calls: usize,
    pub bytes: usize,
}

impl Load {
    pub fn add(&mut self, bytes: usize) {
        self.calls += 1;
        self.bytes += bytes;
    }

    pub fn remove(&mut self, bytes: usize) {
        self.calls -= 1;
        self.bytes -= bytes;
    }

    pub fn is_under(self, most: Self) -> bool {
        self.calls < most.calls && self.bytes < most.bytes
    }
}

pub struct Lane<'a> {
    pub reader: Reader<'a>,
    pub backlog: Backlog,
}

impl Lane<'_> {
    pub fn has_work(&self) -> bool {
        self.reader.next_row().is_some() || self.backlog.has_work()
    }
}
