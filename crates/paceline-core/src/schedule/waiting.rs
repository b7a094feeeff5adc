//! This node's calls in one pool, and where each is waiting.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::{
    call::{Call, State},
    queue::Queue,
};
use crate::{CallId, Time, context::Context};

#[derive(Debug, Default)]
pub(super) struct Calls {
    calls: HashMap<CallId, Call>,
    pub queue: Queue,
    /// Writer, then the call that waits for it.
    awaiting_cache: BTreeSet<(CallId, CallId)>,
    timers: BTreeSet<(Time, CallId)>,
    waiting: usize,
}

impl Calls {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn get(&self, id: CallId) -> Option<&Call> {
        self.calls.get(&id)
    }

    /// Its place may be changed only while it is out of the queue.
    pub fn get_mut(&mut self, id: CallId) -> &mut Call {
        self.calls.get_mut(&id).expect("the queue and the timers name only live calls")
    }

    pub fn insert(&mut self, call: Call) {
        self.calls.insert(call.id(), call);
    }

    pub fn remove(&mut self, cx: &mut Context, id: CallId) -> Option<Call> {
        self.set_state(cx, id, State::Out, None);
        self.calls.remove(&id)
    }

    /// In order of arrival.
    pub fn all_waiting(&self) -> Vec<CallId> {
        let mut ids: Vec<_> =
            self.calls.values().filter(|call| call.state != State::Out).map(Call::id).collect();
        ids.sort_unstable();
        ids
    }

    pub fn next_timer(&self) -> Option<(Time, CallId)> {
        self.timers.first().copied()
    }

    pub fn first_awaiting_cache(&self) -> Option<&Call> {
        self.get(self.awaiting_cache.first()?.1)
    }

    pub fn next_passed_over(&self) -> Option<&Call> {
        self.get(self.next_timer()?.1).filter(|call| call.state == State::PassedOver)
    }

    pub fn next_awaiting(&self, writer: CallId) -> Option<CallId> {
        let waiters = (writer, CallId(0))..=(writer, CallId(u64::MAX));
        self.awaiting_cache.range(waiters).next().map(|&(_, waiter)| waiter)
    }

    /// The one way in and out of the queue, the wait for a cache and the timers.
    pub fn set_state(&mut self, cx: &mut Context, id: CallId, state: State, timer: Option<Time>) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        match call.state {
            State::Queued => self.queue.remove(cx.now, call.standing.flow, call.place),
            State::AwaitingCache { writer } => _ = self.awaiting_cache.remove(&(writer, id)),
            _ => {}
        }
        match state {
            State::Queued => self.queue.push(cx.now, call.standing.flow, call.standing.weight, call.place),
            State::AwaitingCache { writer } => _ = self.awaiting_cache.insert((writer, id)),
            _ => {}
        }
        if call.state != State::Out {
            self.waiting -= 1;
            cx.shared.waiting_calls -= 1;
            cx.shared.waiting_bytes -= call.bytes;
        }
        if state != State::Out {
            self.waiting += 1;
            cx.shared.waiting_calls += 1;
            cx.shared.waiting_bytes += call.bytes;
        }
        if let Some(old) = std::mem::replace(&mut call.timer, timer) {
            self.timers.remove(&(old, id));
        }
        self.timers.extend(timer.map(|at| (at, id)));
        call.state = state;
    }
}

impl std::ops::Index<CallId> for Calls {
    type Output = Call;

    fn index(&self, id: CallId) -> &Call {
        &self.calls[&id]
    }
}
