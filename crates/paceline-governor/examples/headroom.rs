//! Reads what is left of each budget from a reply.

mod emulated;

use paceline_governor::Headroom;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (_api, url) = emulated::api().await?;
    let call =
        reqwest::Client::new().post(url).header("x-api-key", "any").header("anthropic-version", "2023-06-01");
    let reply = call.body(emulated::REQUEST).send().await?;

    let headroom = Headroom::of(reply.headers());
    println!("{headroom:.3?}\nlowest: {:.3?}", headroom.lowest());
    Ok(())
}
