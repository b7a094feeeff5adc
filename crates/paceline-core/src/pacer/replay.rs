//! Other nodes' calls, put through the same steps as our own, at the times when they happened.

use std::{sync::Arc, time::Duration};

use super::{Identity, Pacer, credential};
use crate::{
    Bulletin, CallId, Caller, Time,
    fleet::{Departure, Event, Link, Occasion, Progress},
    pool::Call,
};

impl Pacer {
    pub(super) fn replay(&mut self, at: Time, bulletin: &Arc<Bulletin>) {
        let fleet = self.fleet();
        if bulletin.node == fleet.node {
            return;
        }
        let (link, Some(ended)) = (fleet.link, fleet.peers.hear(at, bulletin)) else { return };
        self.abandon(at, ended);
        for (age, event) in &bulletin.events {
            let age = Duration::try_from_secs_f32(*age).unwrap_or_default();
            let at = Time::from(Duration::from(at).saturating_sub(age));
            match event {
                Event::Flight(flight, progress) if link == Link::Lost => {
                    self.note_unended(at, bulletin.node, *flight, progress)
                }
                Event::Flight(flight, progress) => self.follow(at, bulletin.node, *flight, progress),
                Event::Lesson(lesson) => {
                    let is_wanted = link == Link::Joining || lesson.occasion != Occasion::Routine;
                    let home = (lesson.organization, lesson.pool.clone());
                    self.act(at, &home, |pool, cx| pool.on_lesson(cx, lesson, is_wanted));
                }
            }
        }
    }

    /// Our headers have shown what was spent while we were away, so only what is still running matters.
    fn note_unended(&mut self, at: Time, node: u64, flight: u64, progress: &Progress) {
        let Some(peer) = self.fleet().peers.0.get_mut(&node) else { return };
        match progress {
            Progress::Claimed(departure) | Progress::Resumed(departure) => {
                peer.unended.insert(flight, (at, departure.clone()));
            }
            Progress::Withdrawn | Progress::Refused { .. } | Progress::Ended(_) => {
                peer.unended.remove(&flight);
            }
            Progress::Head { .. } | Progress::PromptUsage(_) | Progress::Output(_) => {}
        }
    }

    fn follow(&mut self, at: Time, node: u64, flight: u64, progress: &Progress) {
        let Some(peer) = self.fleet().peers.0.get_mut(&node) else { return };
        let id = match progress {
            Progress::Withdrawn | Progress::Refused { .. } | Progress::Ended(_) => {
                peer.flights.remove(&flight)
            }
            _ => peer.flights.get(&flight).copied(),
        };
        match (progress, id) {
            (Progress::Claimed(departure), None) => self.admit_peers_call(at, node, flight, departure, false),
            (Progress::Resumed(departure), None) => self.admit_peers_call(at, node, flight, departure, true),
            // It left before the log begins.
            (_, None) | (Progress::Claimed(_) | Progress::Resumed(_), _) => {}
            (Progress::Withdrawn, Some(id)) => {
                self.act_on(at, id, |pool, cx| pool.on_withdrawal(cx, id));
                self.homes.remove(&id);
            }
            (Progress::Head { head, is_success }, Some(id)) => self.on_head(at, id, head, *is_success),
            (Progress::PromptUsage(tokens), Some(id)) => self.on_prompt_usage(at, id, tokens),
            (Progress::Output(tokens), Some(id)) => self.on_output(at, id, *tokens),
            (Progress::Refused { head, refusal, luck }, Some(id)) => {
                self.react(at, id, head, refusal, *luck);
                self.homes.remove(&id);
            }
            (Progress::Ended(ending), Some(id)) => self.on_end(at, id, ending.clone()),
        }
    }

    pub(super) fn admit_peers_call(
        &mut self,
        at: Time,
        node: u64,
        flight: u64,
        departure: &Departure,
        is_resumed: bool,
    ) {
        let &Departure {
            key, named_workspace, tenant, subscription, organization, workspace, priority, ..
        } = departure;
        let caller =
            Caller { key, workspace: named_workspace, tenant, subscription, priority, ..Caller::default() };
        if self.identities.get(credential(&caller)).is_none() {
            self.set_identity(at, &caller, Identity { organization, workspace, subscription });
        }
        self.calls_seen += 1;
        let id = CallId(self.calls_seen);
        let mut call = Call::new(at, id, caller, departure.request.clone(), 0);
        (call.peer, call.attempts) = (Some(node), departure.earlier_attempts.min(100));
        let (home, delay) = (self.place(id, &mut call), (!is_resumed).then_some(departure.delay.into()));
        self.act(at, &home, |pool, cx| pool.admit_peers_call(cx, call, delay));
        if let Some(peer) = self.fleet().peers.0.get_mut(&node) {
            peer.flights.insert(flight, id);
        }
    }
}
