//! Makes a token for a tenant of a gateway that holds the key.

use std::io::{Write, stdout};

use anyhow::Result;
use clap::Args;
use serde_json::json;

use crate::{
    proxy::{TOKEN_PREFIX, token_digest},
    state::random_bytes,
};

#[derive(Args)]
pub struct Token {
    /// Print the token and its digest as JSON
    #[arg(long)]
    json: bool,
}

impl Token {
    pub fn run(self) -> Result<()> {
        let token = format!("{TOKEN_PREFIX}{}", hex::encode(&random_bytes()?[..24]));
        let digest = hex::encode(token_digest(token.as_bytes()));
        if self.json {
            return Ok(writeln!(stdout(), "{}", json!({ "token": token, "token_sha256": digest }))?);
        }
        Ok(writeln!(
            stdout(),
            "Give this token to the team, to use as its API key. It is stored nowhere, and cannot be shown again:\n\n  {token}\n\n\
             Add this line to the team's [tenants.NAME] table, and send the gateway SIGHUP:\n\n  token_sha256 = [\"{digest}\"]"
        )?)
    }
}
