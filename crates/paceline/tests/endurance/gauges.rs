//! What a running gateway holds.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use crate::support::{Gateway, Message, Peer};

impl Gateway {
    fn megabytes(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.child.id())).unwrap();
        let kilobytes = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB")).unwrap();
        kilobytes.trim().parse::<f64>().unwrap() / 1024.0
    }

    pub fn resident_megabytes(&self) -> f64 {
        self.megabytes("VmRSS:")
    }

    pub fn peak_megabytes(&self) -> f64 {
        self.megabytes("VmHWM:")
    }

    #[track_caller]
    pub fn assert_stayed_under(&self, megabytes: f64) {
        let peak = self.peak_megabytes();
        eprintln!("peak memory: {peak:.0} MB, of {megabytes} MB allowed");
        assert!(peak < megabytes, "it took {peak:.0} MB");
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.process.child.id())).unwrap().count()
    }

    /// Summed over its labels.
    pub fn metric(&self, name: &str) -> u64 {
        let request = Message::request("GET", "/metrics").without("host").with("host", "localhost");
        let page = Peer::connect(self.admin()).send(&request).read();
        assert_eq!(page.status(), 200);
        let series =
            page.text().lines().filter_map(|line| line.strip_prefix("paceline_")?.strip_prefix(name));
        let values =
            series.filter(|rest| rest.starts_with(['{', ' '])).filter_map(|rest| rest.rsplit_once(' '));
        values.map(|(_, value)| value.parse::<f64>().unwrap() as u64).sum()
    }
}

/// Whether it comes true in time.
pub fn eventually(patience: Duration, mut is_true: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !is_true() {
        if began.elapsed() > patience {
            return false;
        }
        thread::sleep(Duration::from_millis(20));
    }
    true
}
