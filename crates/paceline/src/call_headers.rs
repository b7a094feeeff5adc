//! The headers of the calls that `batch` and `probe` make: from the variables that the official clients read, and from `--header`.

use std::{env, ffi::OsStr};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{builder::TypedValueParser, error::ErrorKind};
use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};

pub type Header = (HeaderName, HeaderValue);

/// Later versions reject fields that this one takes, such as `temperature`.
const API_VERSION: &str = "2023-06-01";
const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

/// The emulator is given no real key.
pub fn of_calls(flags: &[Header], is_emulated: bool) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    headers.insert("anthropic-version", HeaderValue::from_static(API_VERSION));
    headers.insert("user-agent", HeaderValue::from_static(concat!("paceline/", env!("CARGO_PKG_VERSION"))));
    headers.insert("content-type", HeaderValue::from_static("application/json"));
    headers.insert("accept-encoding", HeaderValue::from_static("identity"));
    if is_emulated {
        headers.insert(API_KEY, HeaderValue::from_static("sk-emulated"));
    } else {
        headers.extend(credential("ANTHROPIC_API_KEY", "")?.map(|key| (API_KEY, key)));
        headers.extend(credential("ANTHROPIC_AUTH_TOKEN", "Bearer ")?.map(|token| (AUTHORIZATION, token)));
        headers.extend(custom()?);
    }
    headers.extend(flags.iter().cloned().collect::<HeaderMap>());
    ensure!(
        headers.contains_key(API_KEY) || headers.contains_key(AUTHORIZATION),
        "set ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN, or try it with --emulate"
    );
    Ok(headers)
}

/// For a key that is made up for an emulator.
pub fn with_key(key: &str) -> Result<HeaderMap> {
    of_calls(&[(API_KEY, key.try_into()?)], true)
}

fn credential(variable: &str, scheme: &str) -> Result<Option<HeaderValue>> {
    let Some(secret) = env::var(variable).ok().filter(|secret| !secret.trim().is_empty()) else {
        return Ok(None);
    };
    let value = HeaderValue::try_from(format!("{scheme}{}", secret.trim())).ok();
    let value = value.filter(|value| value.to_str().is_ok());
    let mut value = value.with_context(|| format!("{variable} holds characters that no key has"))?;
    value.set_sensitive(true);
    Ok(Some(value))
}

/// Those for Paceline are meant for other programs' calls. A batch has flags for them.
fn custom() -> Result<HeaderMap> {
    let text = env::var("ANTHROPIC_CUSTOM_HEADERS").unwrap_or_default();
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let lines = lines.filter(|line| !line.to_lowercase().starts_with("paceline-"));
    lines
        .map(|line| parse(line).map_err(|reason| anyhow!("each line of ANTHROPIC_CUSTOM_HEADERS {reason}")))
        .collect()
}

/// Its errors do not quote the value, which may be a secret.
fn parse(text: &str) -> Result<Header, String> {
    let header = text
        .split_once(':')
        .and_then(|(name, value)| name.trim().parse().ok().zip(value.trim().parse().ok()));
    let header: Header = header.ok_or(r#"takes "NAME: VALUE""#)?;
    let name = header.0.as_str();
    match ["paceline-", "content-"].iter().any(|start| name.starts_with(start)) || name.ends_with("-encoding")
    {
        true => Err(format!("cannot set {name}, which is Paceline's to set")),
        false => Ok(header),
    }
}

/// A plain function's errors would quote the value.
#[derive(Clone)]
pub struct HeaderParser;

impl TypedValueParser for HeaderParser {
    type Value = Header;

    fn parse_ref(
        &self,
        _: &clap::Command,
        _: Option<&clap::Arg>,
        text: &OsStr,
    ) -> Result<Header, clap::Error> {
        parse(&text.to_string_lossy())
            .map_err(|reason| clap::Error::raw(ErrorKind::InvalidValue, format!("--header {reason}\n")))
    }
}
