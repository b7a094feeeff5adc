//! Sends 40 calls at once with a client that the governor knows nothing of.

mod emulated;

use std::error::Error;

use futures_util::future::try_join_all;
use http::{HeaderMap, StatusCode};
use paceline_governor::Governor;

async fn call(
    governor: &Governor,
    client: &reqwest::Client,
    url: &str,
) -> Result<StatusCode, Box<dyn Error>> {
    let mut headers = HeaderMap::new();
    headers.insert("x-api-key", "any".parse()?);
    headers.insert("anthropic-version", "2023-06-01".parse()?);

    let mut permit = governor.permit(&headers, emulated::REQUEST.as_bytes()).await?;
    loop {
        let mut reply = client.post(url).headers(headers.clone()).body(emulated::REQUEST).send().await?;
        permit.on_head(reply.status(), reply.headers());
        while let Some(bytes) = reply.chunk().await? {
            permit.on_bytes(&bytes);
        }
        let Some(next) = permit.finish().await else { return Ok(reply.status()) };
        permit = next;
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let (api, url) = emulated::api().await?;
    let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).build()?;
    let governor = Governor::new();
    let statuses = try_join_all((0..40).map(|_| call(&governor, &client, &url))).await?;

    let succeeded = statuses.iter().filter(|status| status.is_success()).count();
    println!("{succeeded} of 40 succeeded; 429s on the way: {}", api.stats().rate_limited());
    Ok(())
}
