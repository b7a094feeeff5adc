//! The public face, as a program would use it.

mod middleware;
mod permits;

use std::process::Command;

const REQUEST: &str =
    r#"{"model":"claude-sonnet-5","max_tokens":64,"messages":[{"role":"user","content":"Hello"}]}"#;

fn dependencies(features: &str) -> Vec<String> {
    let flags = "tree --locked --offline --package paceline-governor --edges normal --prefix none --features";
    let tree = Command::new(env!("CARGO")).args(flags.split(' ')).arg(features).output().unwrap();
    assert!(tree.status.success(), "{}", String::from_utf8_lossy(&tree.stderr));
    String::from_utf8(tree.stdout)
        .unwrap()
        .lines()
        .map(|line| line.split(' ').next().unwrap().into())
        .collect()
}

#[test]
fn it_pulls_in_only_what_is_asked_for() {
    for (features, wanted) in [("", &[][..]), ("redis", &["redis"]), ("reqwest", &["reqwest", "hyper"])] {
        let all = dependencies(features);
        let heavy = ["redis", "reqwest", "hyper", "rusqlite", "clap", "paceline-emulator"];
        let found: Vec<_> = heavy.into_iter().filter(|name| all.contains(&name.to_string())).collect();
        assert_eq!(found, wanted);
    }
}
