//! Many calls, of which some go wrong at every stage, and six checks on what the gateway makes of them.

mod caller;
mod line;
mod plan;
mod upstream;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use caller::{Caller, Outcome, request};
use plan::{Ending, Lane, Plan, Traffic};

use crate::{
    gauges::eventually,
    support::{Gateway, Home, PATIENCE, Peer, call},
};

const CALLERS: usize = 64;
/// Fewer than the callers, so that calls queue, and slots that leaked would stop them all.
const SLOTS: u64 = 48;
/// From the middle of a run to its end.
const MOST_GROWTH_MEGABYTES: f64 = 16.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Check {
    OneOutcome,
    CutLooksCut,
    SentOnce,
    NothingReserved,
    FlatMemory,
    FlatDescriptors,
}

/// A fault of the kind that a check is there for, made around the gateway to show that the check sees it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sabotage {
    LosesAReply,
    TidiesCutStreams,
    ResendsBrokenCalls,
    LeavesACallOpen,
    LeavesBodiesHeld,
}

/// What the upstream has seen of one call.
#[derive(Default)]
struct Seen {
    attempts: AtomicU8,
    has_run: AtomicBool,
}

struct Soak {
    traffic: Traffic,
    seed: u64,
    calls: u64,
    sabotage: Option<Sabotage>,
    patience: Duration,
    seen: Vec<Seen>,
    outcomes: Mutex<BTreeMap<Outcome, u64>>,
    /// The first failure of each check.
    failures: Mutex<BTreeMap<Check, String>>,
}

impl Soak {
    fn new(traffic: Traffic, calls: u64) -> Self {
        let seed = std::env::var("SOAK_SEED").map_or(1, |seed| seed.parse().expect("SOAK_SEED is a number"));
        let seen = (0..=calls + SLOTS).map(|_| Seen::default()).collect();
        let (outcomes, failures) = Default::default();
        Self { traffic, seed, calls, sabotage: None, patience: PATIENCE, seen, outcomes, failures }
    }

    /// Calls beyond the run's own are never answered, and so hold a slot each.
    fn plan(&self, number: u64) -> Plan {
        if number >= self.calls || (number == 0 && self.sabotage == Some(Sabotage::LosesAReply)) {
            return Plan { ending: Ending::NeverBegins, ..Plan::plain(number) };
        }
        Plan::new(self.traffic, self.seed, number)
    }

    fn fail(&self, check: Check, what: String) {
        self.failures.lock().unwrap().entry(check).or_insert(what);
    }

    fn run(self) -> (Arc<Self>, Gateway) {
        let (soak, home) = (Arc::new(self), Home::new(&format!("max_in_flight = {SLOTS}")));
        let gateway = Gateway::start(&mut home.serve(&format!("http://{}", upstream::start(soak.clone()))));
        let (began, descriptors) = (Instant::now(), gateway.descriptors());
        soak.make_calls(&gateway, 0..soak.calls / 2);
        let halfway = gateway.resident_megabytes();
        soak.make_calls(&gateway, soak.calls / 2..soak.calls);
        let (seconds, _left_open) = (began.elapsed().as_secs_f64(), soak.leave_open(&gateway));
        let at_end = gateway.resident_megabytes();

        soak.check_reservations(&gateway);
        if !eventually(soak.patience, || gateway.descriptors() <= descriptors) {
            soak.fail(Check::FlatDescriptors, format!("{descriptors}, then {}", gateway.descriptors()));
        }
        if !eventually(soak.patience, || gateway.resident_megabytes() < halfway + MOST_GROWTH_MEGABYTES) {
            soak.fail(
                Check::FlatMemory,
                format!("{halfway:.0} MB, then {:.0}", gateway.resident_megabytes()),
            );
        }
        eprintln!(
            "{} calls with seed {} in {seconds:.0} s: {:?}",
            soak.calls,
            soak.seed,
            soak.outcomes.lock().unwrap()
        );
        eprintln!(
            "memory: {halfway:.0} MB halfway, {at_end:.0} at the last call, {:.0} at rest, {:.0} at most",
            gateway.resident_megabytes(),
            gateway.peak_megabytes()
        );
        eprintln!("descriptors: {descriptors} before, {} after", gateway.descriptors());
        eprintln!("rows that the journal lost: {}", gateway.metric("journal_unwritten_total"));
        (soak, gateway)
    }

    fn make_calls(&self, gateway: &Gateway, numbers: Range<u64>) {
        let (next, address) = (AtomicU64::new(numbers.start), gateway.address);
        let work = || {
            let mut caller = Caller { soak: self, gateway: address, line: None };
            let numbers =
                std::iter::repeat_with(|| next.fetch_add(1, SeqCst)).take_while(|&next| next < numbers.end);
            for plan in numbers.map(|number| self.plan(number)) {
                let Some(outcome) = caller.call(&plan) else { return };
                *self.outcomes.lock().unwrap().entry(outcome).or_default() += 1;
                if outcome == Outcome::Interrupted && self.sabotage == Some(Sabotage::ResendsBrokenCalls) {
                    caller.call(&plan);
                }
            }
        };
        thread::scope(|scope| (0..CALLERS).for_each(|_| _ = scope.spawn(work)));
    }

    fn hold_slot(&self, gateway: &Gateway, number: u64) -> Peer {
        let mut caller = Peer::connect(gateway.address);
        caller.write(request(&self.plan(number)));
        caller
    }

    fn leave_open(&self, gateway: &Gateway) -> Option<Peer> {
        match self.sabotage? {
            Sabotage::LeavesACallOpen => Some(self.hold_slot(gateway, self.calls + SLOTS)),
            Sabotage::LeavesBodiesHeld => {
                let mut caller = gateway.send(&call().chunked());
                caller.send_chunk(vec![b' '; 100 << 20]);
                Some(caller)
            }
            _ => None,
        }
    }

    fn check_reservations(&self, gateway: &Gateway) {
        let held = || gateway.metric("in_flight") + gateway.metric("queue_depth");
        if !eventually(self.patience, || held() == 0) {
            return self.fail(Check::NothingReserved, format!("{} calls are in flight or waiting", held()));
        }
        // The gateway's own count: it has settled each call that reached the API, and none twice.
        let paced = (0..self.calls).filter(|&number| self.plan(number).lane != Lane::Unpaced);
        let sent: Vec<_> = paced.map(|number| self.seen[number as usize].attempts.load(SeqCst) > 0).collect();
        let possible = sent.iter().filter(|&&is_sent| is_sent).count() as u64..=sent.len() as u64;
        let settled = || gateway.metric("calls_total");
        if !eventually(self.patience, || possible.contains(&settled())) {
            self.fail(Check::OneOutcome, format!("{} calls were settled, not {possible:?}", settled()));
        }
        let mut slots = self.calls..self.calls + SLOTS;
        let _holders: Vec<_> = slots.clone().map(|number| self.hold_slot(gateway, number)).collect();
        let has_run = |number| eventually(self.patience, || self.seen[number as usize].has_run.load(SeqCst));
        if !slots.all(has_run) {
            self.fail(Check::NothingReserved, "not every slot can be taken again".to_owned());
        }
    }

    /// Gives the number of different outcomes.
    #[track_caller]
    fn assert_passes(self, cap_megabytes: f64) -> usize {
        let (soak, gateway) = self.run();
        assert_eq!(*soak.failures.lock().unwrap(), BTreeMap::new());
        gateway.assert_stayed_under(cap_megabytes);
        let outcomes = soak.outcomes.lock().unwrap();
        assert_eq!(outcomes.values().sum::<u64>(), soak.calls);
        outcomes.len()
    }
}

#[test]
fn ten_thousand_mixed_calls() {
    assert!(Soak::new(Traffic::Mixed, 10_000).assert_passes(200.0) >= 7);
}

#[test]
#[ignore = "takes minutes; see docs/figures.md"]
fn a_million_mixed_calls() {
    assert_eq!(Soak::new(Traffic::Mixed, 1_000_000).assert_passes(200.0), 8);
}

#[test]
fn twelve_thousand_distinct_keys_models_tenants_and_prefixes() {
    Soak::new(Traffic::Distinct, 12_000).assert_passes(200.0);
}

#[test]
#[ignore = "takes minutes; see docs/figures.md"]
fn a_million_distinct_keys_models_tenants_and_prefixes() {
    Soak::new(Traffic::Distinct, 1_000_000).assert_passes(200.0);
}

#[test]
fn each_check_can_fail() {
    use {Check::*, Sabotage::*};
    thread::scope(|scope| {
        for (sabotage, checks) in [
            (LosesAReply, &[OneOutcome][..]),
            (TidiesCutStreams, &[CutLooksCut]),
            (ResendsBrokenCalls, &[SentOnce]),
            (LeavesACallOpen, &[NothingReserved, FlatDescriptors]),
            (LeavesBodiesHeld, &[FlatMemory, FlatDescriptors]),
        ] {
            scope.spawn(move || {
                let (sabotage, patience) = (Some(sabotage), Duration::from_secs(10));
                let (soak, _) = Soak { seed: 1, sabotage, patience, ..Soak::new(Traffic::Mixed, 600) }.run();
                let failures = soak.failures.lock().unwrap();
                assert!(
                    checks.iter().all(|check| failures.contains_key(check)),
                    "{sabotage:?}: {failures:?}"
                );
            });
        }
    });
}
