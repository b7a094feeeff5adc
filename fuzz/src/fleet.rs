//! Another node's log entries, replayed into the core. Random bytes are seldom an entry, so the input says
//! which numbers of real entries to change, and to what.

use std::{
    collections::HashSet,
    sync::{Arc, LazyLock},
    time::Duration,
};

use paceline_core::*;
use regex::Regex;

const ENTRIES: &str = include_str!("../../crates/paceline-governor/tests/fleet/layout-1.jsonl");
const NUMBERS: &str = "0 1 2 6 13 100 1000000 2147483647 4294967295 18446744073709551615 -1 -2147483648 \
                       0.5 1e-30 1e-320 1e18 3e38 1e39 1e308 -1e308 null";
/// Those of the entries, so that our calls meet theirs.
const KEY: Digest = Digest(11);
const ORGANIZATION: Digest = Digest(13);
const MOST_STEPS: usize = 20_000;

/// The entries, with each number as a part of its own at an odd index.
static PARTS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let (mut parts, mut end) = (Vec::new(), 0);
    for found in Regex::new(r"[:,\[]([\d.]+|null)").unwrap().captures_iter(ENTRIES) {
        let number = found.get(1).unwrap();
        parts.extend([&ENTRIES[end..number.start()], number.as_str()]);
        end = number.end();
    }
    [parts, vec![&ENTRIES[end..]]].concat()
});

/// Whatever the others say, each of our calls gets one verdict, the core comes to rest, and its status
/// can be shown.
pub fn entries(input: &[u8]) {
    let (mut parts, numbers) = (PARTS.clone(), NUMBERS.split(' ').collect::<Vec<_>>());
    for &[high, low, number] in input.as_chunks().0 {
        let place = usize::from(u16::from_be_bytes([high, low])) % (parts.len() / 2);
        parts[2 * place + 1] = numbers[usize::from(number) % numbers.len()];
    }
    let entries: Vec<Arc<LogEntry>> = parts.concat().lines().flat_map(serde_json::from_str).collect();

    let mut node = Node::new();
    for entry in entries.iter().chain(&entries) {
        node.log.exchange(node.now.into(), Cursor::default(), Some(entry.clone()));
        node.pacer.on_news(node.now);
        node.submit();
        node.run_for(Duration::from_millis(300));
        let status = serde_json::to_string(&node.pacer.status(node.now)).unwrap();
        serde_json::from_str::<Vec<PoolStatus>>(&status).expect(&status);
        let fleet = serde_json::to_string(&node.pacer.fleet_status(node.now)).unwrap();
        serde_json::from_str::<FleetStatus>(&fleet).expect(&fleet);
    }
    for _ in 0..30 {
        if !node.waiting.is_empty() {
            node.run_for(Duration::from_secs(1));
        }
    }
    assert!(node.waiting.is_empty(), "a call outlived its deadline");
}

struct Node {
    pacer: Pacer,
    log: Log<Arc<LogEntry>>,
    now: Time,
    waiting: HashSet<CallId>,
}

impl Node {
    fn new() -> Self {
        let (mut pacer, now) = (
            Pacer::new(Policy::default(), paceline_claude::HEADER_PRECISION, 1),
            Duration::from_secs(1_000).into(),
        );
        pacer.join(now, 99, "new".into());
        Self { pacer, log: Log::new(1, Bounds::default()), now, waiting: HashSet::new() }
    }

    fn submit(&mut self) {
        let (name, pool) = ("claude-sonnet-5".into(), "sonnet-5".into());
        let model = Model { name, pool, fast: false, cache_minimum: 1_024, cache_reads_count: false };
        let prompt = Prompt { size: Size::of(Content::Letters, 900.0), ..Prompt::default() };
        let request = Request { model, prompt, kind: Digest(16), max_tokens: Some(4_096), streamed: true };
        let caller = Caller { key: KEY, deadline: Some(Duration::from_secs(20)), ..Caller::default() };
        self.waiting.insert(self.pacer.submit(self.now, caller, request, 1_000));
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        for _ in 0..MOST_STEPS {
            self.answer_calls();
            let exchange = self.pacer.next_exchange();
            let Some(next) = exchange.into_iter().chain(self.pacer.next_wake()).min().filter(|&at| at <= end)
            else {
                self.now = end;
                return;
            };
            self.now = self.now.max(next);
            if exchange == Some(next) {
                let (cursor, entry) = self.pacer.begin_exchange(self.now);
                let page = self.log.exchange(self.now.into(), cursor, entry.map(Arc::new));
                self.pacer.on_page(self.now, page);
            } else {
                self.pacer.on_time(self.now);
            }
        }
        panic!("the core never comes to rest");
    }

    fn answer_calls(&mut self) {
        while let Some(action) = self.pacer.poll_action() {
            let Action::Decide(id, verdict) = action else { continue };
            assert!(self.waiting.remove(&id), "a second verdict");
            if let Verdict::Send { .. } = verdict {
                let mut head =
                    Head { organization: Some(ORGANIZATION), workspace: Some(Digest(14)), ..Head::default() };
                head.readings[1] =
                    Reading { limit: Some(200_000), remaining: Some(190_000), full_in: Some(3.0) };
                let tokens = Tokens { input: 900, output: 40, ..Tokens::default() };
                self.pacer.on_head(self.now, id, &head, true);
                self.pacer.on_end(self.now, id, Ending::Complete(Usage { tokens, ..Usage::default() }));
            }
        }
    }
}
