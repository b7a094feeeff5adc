//! Times `read_request` on an agent's conversation of about 400 kB. Run it with `--release`.

use std::{hint::black_box, time::Instant};

use paceline_claude::{Hasher, Models, read_request};
use serde_json::json;

fn main() {
    let code = include_str!("../src/json.rs");
    let turns = (0..110).flat_map(|id| {
        let call = json!({"type": "tool_use", "id": id, "name": "read", "input": {"path": "src/json.rs"}});
        let result = json!({"type": "tool_result", "tool_use_id": id, "content": code.lines().take(90).collect::<Vec<_>>().join("\n")});
        [
            json!({"role": "assistant", "content": [{"type": "text", "text": "I will read the file next."}, call]}),
            json!({"role": "user", "content": [result]}),
        ]
    });
    let request =
        json!({"model": "claude-opus-5", "cache_control": {}, "messages": turns.collect::<Vec<_>>()});
    let (body, models, hasher) = (request.to_string(), Models::default(), Hasher::new([0; 32]));
    let mut times = [(); 501].map(|()| {
        let start = Instant::now();
        black_box(read_request(body.as_bytes(), &Default::default(), &models, &hasher));
        start.elapsed()
    });
    times.sort();
    println!("{} kB in {:.2?} at the median", body.len() / 1000, times[times.len() / 2]);
}
