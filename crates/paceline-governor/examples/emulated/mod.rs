//! An emulated API for the examples, so that they need no key.

use paceline_emulator::{Emulator, Settings};

pub const REQUEST: &str =
    r#"{"model":"claude-sonnet-5","max_tokens":64,"messages":[{"role":"user","content":"Hello"}]}"#;

/// Gives it with its Messages URL. It allows five calls a second.
pub async fn api() -> Result<(Emulator, String), Box<dyn std::error::Error>> {
    let settings = Settings { rpm: 300, request_burst_seconds: 2.0, reply_tokens: 10, ..Settings::default() };
    let (emulator, listener) =
        (Emulator::new(settings)?, tokio::net::TcpListener::bind("127.0.0.1:0").await?);
    let url = format!("http://{}/v1/messages", listener.local_addr()?);
    tokio::spawn(emulator.clone().serve(listener));
    Ok((emulator, url))
}
