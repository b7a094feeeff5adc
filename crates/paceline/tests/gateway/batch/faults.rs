//! Seeded mixtures of faults. Each request must end with its own right result, and be paid for within the bound.

use std::{
    io::Write,
    net::TcpListener,
    ops::Range,
    sync::{Arc, Mutex},
};

use fastrand::Rng;
use rustix::process::Signal;

use super::*;

const REQUESTS: usize = 120;
/// The API rejects this one.
const REJECTED: usize = 13;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Overload,
    ServerError,
    Timeout,
    Reset,
    ErrorEvent,
    CutStream,
    /// These two last until a proxy would cut them. The batch's own patience is tested in virtual time.
    Stall,
    OnlyPings,
    ErrorUnder200,
    PageUnder200,
}

const FAULTS: [Fault; 10] = {
    use Fault::*;
    [
        Overload,
        ServerError,
        Timeout,
        Reset,
        ErrorEvent,
        CutStream,
        Stall,
        OnlyPings,
        ErrorUnder200,
        PageUnder200,
    ]
};

struct Upstream {
    random: Rng,
    /// It begins when so many have been answered.
    outage: (usize, Fault),
    outage_time: Option<Range<Instant>>,
    answered: usize,
    /// By request: the calls that may have been billed in this run, and the whole answers ever given.
    billed: [u32; REQUESTS + 1],
    answers: [u32; REQUESTS + 1],
    has_failed: [bool; REQUESTS + 1],
    is_working: bool,
}

impl Upstream {
    /// Outside the outage, one request in ten fails once, though never one that would prolong it.
    fn fault_of(&mut self, request: usize) -> Option<Fault> {
        let now = Instant::now();
        if self.answered >= self.outage.0 {
            self.outage_time.get_or_insert(now..now + Duration::from_secs(3));
        }
        let is_unlucky = !std::mem::replace(&mut self.has_failed[request], true) && self.random.u8(..10) == 0;
        let fault = match self.outage_time.as_ref().is_some_and(|time| time.contains(&now)) {
            true => Some(self.outage.1),
            false => self.random.choice(FAULTS).filter(|_| is_unlucky && self.is_working),
        };
        self.is_working = fault.is_none();
        self.billed[request] += u32::from(!matches!(fault, Some(Fault::Overload | Fault::ServerError)));
        self.answers[request] += u32::from(fault.is_none());
        self.answered += usize::from(fault.is_none());
        fault
    }
}

fn answer(mut peer: Peer, upstream: &Mutex<Upstream>) {
    let request = peer.read();
    let number: usize =
        request.text().split("Prompt ").nth(1).unwrap().split('"').next().unwrap().parse().unwrap();
    let fault = upstream.lock().unwrap().fault_of(number);
    let event = |data: Value| format!("data: {data}\n\n");
    let text = event(
        json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": number.to_string() } }),
    );
    let reason = event(
        json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": { "output_tokens": 1 } }),
    );
    match fault {
        None if number == REJECTED => peer.send(&error(400, "invalid_request_error", "No.")),
        None => {
            peer.send(&stream()).send_chunk(START);
            for _ in 0..number % 4 {
                thread::sleep(Duration::from_millis(40));
                peer.send_chunk(PING);
            }
            let end = ["data: [DONE]\n\n", "data: {\"type\":\"message_stop\"}\n\n"][number % 2];
            peer.send_chunk([&text, &reason, end].concat());
            // The gateway may have all that it needs.
            _ = peer.0.get_mut().write_all(b"0\r\n\r\n");
            &mut peer
        }
        Some(Fault::Overload) => peer.send(&overloaded()),
        Some(Fault::ServerError) => peer.send(&error(500, "api_error", "Internal server error")),
        Some(Fault::Timeout) => peer.send(&Message::reply(504).with_body("<html>")),
        Some(Fault::Reset) => return,
        Some(Fault::ErrorEvent) => peer.send(&stream()).send_chunk([START, &text, OVERLOADED_EVENT].concat()),
        Some(Fault::CutStream) => peer.send(&stream()).send_chunk([START, &text].concat()).send_chunk(""),
        Some(Fault::Stall) => {
            peer.send(&stream()).send_chunk([START, &text].concat());
            thread::sleep(Duration::from_secs(1));
            &mut peer
        }
        Some(Fault::OnlyPings) => {
            peer.send(&stream());
            for _ in 0..5 {
                thread::sleep(Duration::from_millis(200));
                peer.send_chunk(PING);
            }
            peer.send_chunk("")
        }
        Some(Fault::ErrorUnder200) => peer.send(&Message { line: success().line, ..overloaded() }),
        Some(Fault::PageUnder200) => peer.send(&success().with_body("{\"login\":\"required\"}")),
    };
}

fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let outage = ([0, REQUESTS / 2, REQUESTS - 10][seed as usize % 3], FAULTS[seed as usize % FAULTS.len()]);
    let upstream = Arc::new(Mutex::new(Upstream {
        random: random.fork(),
        outage,
        outage_time: None,
        answered: 0,
        billed: [0; _],
        answers: [0; _],
        has_failed: [false; _],
        is_working: false,
    }));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, api) = (format!("http://{}", listener.local_addr().unwrap()), upstream.clone());
    thread::spawn(move || {
        for (stream, api) in listener.incoming().flatten().zip(std::iter::repeat(api)) {
            thread::spawn(move || answer(Peer::over(stream), &api));
        }
    });

    let site = Site::new("max_in_flight = 4", REQUESTS);
    let signal = random.choice([Signal::HUP, Signal::TERM, Signal::INT, Signal::STOP]).unwrap();
    let (signal_at, mut code) = (random.usize(1..REQUESTS / 2), None);
    for round in 0..3 {
        let process = Process::start(&mut site.command(&url, &["in.jsonl", "-o", "out.jsonl"]));
        if round == 0 {
            eventually(|| upstream.lock().unwrap().answered >= signal_at);
            process.signal(signal);
            thread::sleep(Duration::from_millis(500));
            process.signal(Signal::CONT);
        }
        code = Some(finish(process).code);
        let billed = std::mem::replace(&mut upstream.lock().unwrap().billed, [0; _]);
        assert!(billed.iter().all(|&calls| calls <= 3), "seed {seed}: {billed:?}");
    }
    assert_eq!(code, Some(3), "seed {seed}");
    let (results, answers) = (site.results(), upstream.lock().unwrap().answers);
    for number in 1..=REQUESTS {
        let result = &results[&format!("id-{number}")];
        let (found, expected) = match number {
            REJECTED => (&result["error"]["error"]["message"], "No.".into()),
            _ => (&result["message"]["content"][0]["text"], number.to_string()),
        };
        assert_eq!(
            (found, answers[number]),
            (&json!(expected), 1),
            "seed {seed}, {outage:?}, {signal:?}: {result}"
        );
    }
}

/// The first 30 seeds have each fault as an outage at the start, in the middle and at the end.
#[test]
fn every_request_gets_one_right_result_and_no_answer_is_paid_for_twice() {
    let first: u64 = std::env::var("FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    thread::scope(|scope| (first..first + 30).for_each(|seed| _ = scope.spawn(move || run(seed))));
}
