//! Reads a Redis URL. Errors are fixed sentences, because any part of a malformed URL may be a password.

use std::net::Ipv6Addr;

use percent_encoding::percent_decode_str;
use redis::RedisConnectionInfo;

type Parsed<T> = Result<T, &'static str>;

pub struct Address {
    /// The URL without its user, password and options.
    pub shown: String,
    pub is_tls: bool,
    /// One server, some of a cluster's nodes, or the sentinels. Never empty.
    pub hosts: Vec<(String, u16)>,
    pub login: RedisConnectionInfo,
    pub sentinels: Option<Sentinels>,
}

pub struct Sentinels {
    pub primary: String,
    pub login: RedisConnectionInfo,
}

impl Address {
    pub fn parse(url: &str) -> Parsed<Self> {
        const SCHEMES: &str = "start it with redis://, rediss://, redis+sentinel:// or redis+cluster://";
        let (scheme, rest) = url.trim().split_once("://").ok_or(SCHEMES)?;
        let scheme = scheme.to_ascii_lowercase();
        let (protocol, topology) = scheme.split_at(scheme.find('+').unwrap_or(scheme.len()));
        let is_tls = match (protocol, topology) {
            ("redis" | "valkey", "" | "+sentinel" | "+cluster") => false,
            ("rediss" | "valkeys", "" | "+sentinel" | "+cluster") => true,
            _ => return Err(SCHEMES),
        };
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        if credentials.contains(['/', '?', '#']) || rest.contains('#') {
            return Err("percent-encode each / ? # and @ in a password");
        }
        let (place, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (hosts, mut path) = place.split_once('/').unwrap_or((place, ""));

        let mut sentinels = None;
        if topology == "+sentinel" {
            let primary;
            (primary, path) = path.split_once('/').unwrap_or((path, ""));
            if primary.is_empty() {
                return Err("name the primary after the sentinels, as in host:26379/mymaster");
            }
            // It is the only free text among what is shown.
            if primary.contains(|c: char| c.is_control() || c.is_whitespace()) {
                return Err("the primary's name cannot hold a space or a control character");
            }
            sentinels = Some(Sentinels { primary: decode(primary)?, login: sentinel_login(options)? });
        } else if !options.is_empty() {
            return Err("only a redis+sentinel:// URL takes options after a ?");
        }

        let port = if sentinels.is_some() { 26379 } else { 6379 };
        let hosts = hosts.split(',').map(|text| host(text, port)).collect::<Parsed<Vec<_>>>()?;
        if topology.is_empty() && hosts.len() > 1 {
            return Err("several hosts need redis+sentinel:// or redis+cluster://");
        }
        let database: u32 = match path {
            "" => 0,
            number => number.parse().map_err(|_| "the database must be a number")?,
        };
        if topology == "+cluster" && database != 0 {
            return Err("a cluster has only database 0");
        }
        // A lone word is the password, as it is for redis-cli.
        let (user, password) = credentials.split_once(':').unwrap_or(("", credentials));
        let login = login(user, password)?.set_db(database.into());
        Ok(Self { shown: format!("{scheme}://{place}"), is_tls, hosts, login, sentinels })
    }
}

fn host(text: &str, default_port: u16) -> Parsed<(String, u16)> {
    let (name, port) = match text.rsplit_once(':') {
        Some((name, port)) if !text.ends_with(']') => (name, port.parse().unwrap_or(0)),
        _ => (text, default_port),
    };
    let in_brackets = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
    let is_valid = match in_brackets {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)),
    };
    match (is_valid, port) {
        (false, _) => Err("a host must be a name, an IPv4 address or an IPv6 address in brackets"),
        (true, 0) => Err("a port must be a number from 1 to 65535"),
        (true, _) => Ok((in_brackets.unwrap_or(name).to_owned(), port)),
    }
}

fn sentinel_login(options: &str) -> Parsed<RedisConnectionInfo> {
    let mut user = "";
    let mut password = "";
    for option in options.split_terminator('&') {
        match option.split_once('=') {
            Some(("sentinel_username", value)) => user = value,
            Some(("sentinel_password", value)) => password = value,
            _ => return Err("the only options are sentinel_username and sentinel_password"),
        }
    }
    login(user, password)
}

fn login(user: &str, password: &str) -> Parsed<RedisConnectionInfo> {
    let login = RedisConnectionInfo::default();
    Ok(match (user, password) {
        ("", "") => login,
        ("", _) => login.set_password(decode(password)?),
        _ => login.set_username(decode(user)?).set_password(decode(password)?),
    })
}

fn decode(text: &str) -> Parsed<String> {
    percent_decode_str(text).decode_utf8().map(Into::into).map_err(|_| "its percent-encoding is not UTF-8")
}
