//! Requests to stop.

use std::{
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

/// `timeout` and the like signal a process and then its group, which is one request to stop.
const ECHO: Duration = Duration::from_millis(500);

/// Listens from now on, and gives a future for the next request to stop each time it is called.
pub fn stop_signals() -> Result<impl AsyncFnMut()> {
    listen(!ignores_hang_ups())
}

/// The same, for a command to which SIGHUP means something else.
pub fn stop_signals_but_hang_up() -> Result<impl AsyncFnMut()> {
    listen(false)
}

fn listen(stops_on_hang_up: bool) -> Result<impl AsyncFnMut()> {
    let mut kinds = vec![SignalKind::terminate(), SignalKind::interrupt(), SignalKind::quit()];
    kinds.extend(stops_on_hang_up.then(SignalKind::hangup));
    let mut signals = kinds.iter().map(|&kind| signal(kind)).collect::<Result<Vec<_>, _>>()?;
    let mut last: Option<Instant> = None;
    Ok(async move || {
        loop {
            let (_, index, _) = select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
            // A closing terminal may send several, and nobody is there to insist.
            let can_insist = kinds[index] != SignalKind::hangup();
            if last.is_none_or(|last| can_insist && last.elapsed() > ECHO) {
                return last = Some(Instant::now());
            }
        }
    })
}

/// As under `nohup`. No safe call reads that, but a child inherits it.
fn ignores_hang_ups() -> bool {
    let mut child = Command::new("/bin/sh");
    child.args(["-c", "kill -HUP $$"]).stdin(Stdio::null()).status().is_ok_and(|status| status.success())
}
