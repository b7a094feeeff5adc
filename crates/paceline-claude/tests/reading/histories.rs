use paceline_claude::{Histories, read_call};
use serde_json::{Value, json};

use super::*;

fn block(random: &mut fastrand::Rng) -> Value {
    let text = "word \"é\"\n".repeat(random.usize(1..600));
    let mut block = match random.u8(..7) {
        0 => json!({ "type": "thinking", "thinking": text }),
        1 => json!({ "type": "tool_use", "id": "t", "name": "read", "input": { "path": text } }),
        2 => json!({ "type": "tool_result", "content": [{ "type": "tool_reference", "tool_name": "late" }] }),
        3 => json!({ "type": "image", "source": { "type": "url", "url": text } }),
        _ => json!({ "type": "text", "text": text }),
    };
    if random.u8(..12) == 0 {
        block["cache_control"] = json!({ "type": "ephemeral" });
    }
    block
}

#[test]
fn a_conversation_reads_the_same_whether_or_not_its_history_is_known() {
    let histories = Histories::new(1);
    for seed in 0..8 {
        let (mut random, mut messages) = (fastrand::Rng::with_seed(seed), Vec::new());
        for turn in 0..30 {
            let content: Vec<_> = (0..random.usize(1..4)).map(|_| block(&mut random)).collect();
            messages.push(json!({ "role": (["user", "assistant"][turn % 2]), "content": content }));
            // Programs also edit their histories, often far from a message's start.
            if random.u8(..4) == 0 {
                let edited = random.usize(..messages.len());
                messages[edited]["content"].as_array_mut().unwrap().push(block(&mut random));
            }
            let model = random.choice(["claude-sonnet-5", "claude-sonnet-5", "claude-haiku-4-5"]).unwrap();
            let tools = [json!({ "name": "late", "description": "A deferred tool.", "defer_loading": true })];
            let body = json!({ "messages": messages, "model": model, "tools": tools }).to_string();
            let [known, fresh] = [Some(&histories), None].map(|histories| {
                let read = read_call(body.as_bytes(), &HeaderMap::new(), &MODELS, &hasher(), histories, true)
                    .unwrap();
                (read.request, read.settings, read.layout.map(|layout| format!("{:?}", layout.outline)))
            });
            assert_eq!(known, fresh, "seed {seed}, turn {turn}");
        }
    }
}
