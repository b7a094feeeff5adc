//! The values that flags take, other than numbers.

use std::str::FromStr;

use clap::ValueEnum;
use serde::{Serialize, Serializer};

use crate::refusal::RefusalKind;

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Counting {
    /// A bucket that refills continuously
    Bucket,
    /// A window that starts from zero at each multiple of its length
    Fixed,
    /// A window that ends at the present moment
    Sliding,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Admission {
    /// Its whole input; a call larger than the limit never gets in
    Strict,
    /// Any level above zero; the bucket may go into debt
    Debt,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum HeaderMode {
    /// -limit, -remaining and -reset
    Full,
    /// -remaining and -reset only
    NoLimit,
    /// -limit and -remaining only
    NoReset,
    /// Those of the request limit only
    RequestsOnly,
    /// Those of the token limits only
    TokensOnly,
    /// No rate-limit headers; refusals keep retry-after
    None,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum RampWindow {
    /// Usage starts from zero at each whole minute
    Calendar,
    /// Usage is that of the last 60 seconds
    Sliding,
    /// The allowance refills like a bucket, and is raised at each whole minute
    Bucket,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum RetryAfter {
    /// The least wait that works
    True,
    /// 1 or 2 seconds, whatever would work
    Short,
    /// No retry-after header
    None,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum OutageKind {
    /// 529
    Overloaded,
    /// 500
    ServerError,
    /// Connections are refused
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LimitChange {
    /// After the first call.
    pub seconds: f64,
    pub factor: f64,
}

/// One refusal that no limit explains.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stray {
    /// After the first call.
    pub seconds: f64,
    pub kind: RefusalKind,
}

impl FromStr for LimitChange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(seconds, factor): (f64, &str)| Some(Self { seconds, factor: factor.parse().ok()? });
        split_time(text).and_then(parse).ok_or("write seconds and a factor, as in 120:0.5")
    }
}

impl FromStr for Stray {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(seconds, kind)| Some(Self { seconds, kind: RefusalKind::from_str(kind, false).ok()? });
        split_time(text).and_then(parse).ok_or("write seconds and a kind of refusal, as in 30:concurrency")
    }
}

impl Serialize for LimitChange {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}:{}", self.seconds, self.factor))
    }
}

impl Serialize for Stray {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let kind = self.kind.to_possible_value().unwrap_or_default();
        serializer.collect_str(&format_args!("{}:{}", self.seconds, kind.get_name()))
    }
}

fn split_time(text: &str) -> Option<(f64, &str)> {
    let (seconds, rest) = text.split_once(':')?;
    Some((seconds.parse().ok()?, rest))
}
