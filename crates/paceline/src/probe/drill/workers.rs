//! The drill's workers, and the gateways that it starts for them.

use std::{ffi::OsString, process::Stdio, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use paceline_claude::Hasher;
use paceline_governor::Governor;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Map, Value, json};
use tokio::{process::Command, time::sleep};

use super::mock::Mock;
use crate::{
    call_headers,
    config::Config,
    fleet::RedisSettings,
    net::bind_loopback,
    probe::call::{Http, Transport},
    proxy::{Endpoint, Gateway, LetterRecorder, Origin, Upstream},
    session::point_at,
};

const PAUSE: Duration = Duration::from_millis(50);

/// No API accepts it, so a call that goes astray costs nothing.
pub fn made_up_key() -> String {
    format!("paceline-drill-{:016x}", fastrand::u64(..))
}

/// Calls without end and pays no heed to `retry-after`, so that any waiting is the gateway's doing.
pub async fn impatient_worker(gateway: &Origin, key: &str, model: &str) -> Result<()> {
    let http = Http::new(gateway.clone(), call_headers::with_key(key)?)?;
    let body =
        json!({ "model": model, "max_tokens": 16, "messages": [{ "role": "user", "content": "Hello" }] });
    let body = Bytes::from(body.to_string());
    loop {
        _ = http.send(body.clone(), None).await;
        sleep(PAUSE).await;
    }
}

/// Ends all that a worker's command started.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        _ = self.0.map(|group| kill_process_group(group, Signal::KILL));
    }
}

/// Runs the user's command, and again whenever it ends. The one copy that is given the mock speaks for all:
/// its errors are shown, and end the drill if no call has been made.
pub async fn own_worker(base_url: &Origin, key: &str, words: &[OsString], mock: Option<&Mock>) -> Result<()> {
    let mut command = Command::new(&words[0]);
    point_at(command.args(&words[1..]).env("ANTHROPIC_API_KEY", key), &base_url.to_string());
    command.env_remove("ANTHROPIC_AUTH_TOKEN").env_remove("PACELINE_UPSTREAM");
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null());
    command.stderr(if mock.is_some() { Stdio::inherit() } else { Stdio::null() });
    loop {
        let mut child = command.spawn().with_context(|| format!("cannot run {:?}", words[0]))?;
        let group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
        let status = child.wait().await?;
        drop(group);
        ensure!(
            status.success() || mock.is_none_or(|mock| mock.log().has_had_call()),
            "the drill's worker failed before it made a call ({status})"
        );
        // One that keeps failing should not flood the terminal.
        sleep(if status.success() { PAUSE } else { 10 * PAUSE }).await;
    }
}

/// The same Redis under another prefix, so that the real fleet does not count the drill's nodes.
pub fn own_fleet(flags: &RedisSettings, file: &RedisSettings) -> Result<RedisSettings> {
    let setting =
        |name: &str| flags.variables().chain(file.variables()).find(|it| it.0 == name).map(|it| it.1.trim());
    let prefix = setting("PACELINE_REDIS_PREFIX").filter(|prefix| !prefix.is_empty()).unwrap_or("paceline");
    let mut settings = Map::from_iter([("prefix".into(), format!("{prefix}-drill").into())]);
    settings.extend(setting("PACELINE_REDIS").map(|url| ("url".into(), url.into())));
    Ok(serde_json::from_value(Value::Object(settings))?)
}

/// A gateway with the user's settings in front of the mock. It keeps nothing on disk.
pub async fn start_gateway(
    config: &Config,
    redis: &RedisSettings,
    mock: &Origin,
) -> Result<(Governor, Origin)> {
    let fleet = redis.fleet(&RedisSettings::default())?;
    let models = config.models();
    let hasher = fleet.as_ref().map_or_else(|| Hasher::new([0; 32]), |fleet| fleet.hasher.clone());
    let policy = config.policy(&models, &hasher)?;
    let governor = Governor::builder().policy(policy).models(models).hasher(hasher).build();
    let (listener, address) = bind_loopback()?;
    if let Some(fleet) = fleet {
        let joined = governor.join(fleet.store.clone(), &fleet.node_name(Some(address))).await;
        joined.with_context(|| format!("cannot join the drill's fleet at {}", fleet.id))?;
        if governor.fleet().is_some_and(|fleet| fleet.is_degraded) {
            say!("paceline: {} does not answer, so the drill's gateways cannot share a deadline", fleet.id);
        }
    }
    let gateway = Gateway::new(
        governor.clone(),
        Upstream::new(mock.clone())?,
        config,
        LetterRecorder::temporary(Default::default()),
    );
    tokio::spawn(gateway.serve(listener, Arc::new(Endpoint::default())));
    Ok((governor, Origin::at(address)))
}
