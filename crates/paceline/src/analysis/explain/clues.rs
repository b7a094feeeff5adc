//! What one line of text shows of an error. The forms are too many, and too often cut short, for a strict
//! parser: JSON, Python dicts and Node's dumps are all read as braces and `key: value` pairs.

use std::sync::LazyLock;

use paceline_claude::status_of_error_type;
use regex::{Captures, Regex};

pub type Pattern = LazyLock<Regex>;

/// `\b` and `\w` are ASCII's: Unicode's would send every line with an accent to a far slower engine.
pub fn pattern(source: &str) -> Regex {
    let source = source.replace(r"\b", r"(?-u:\b)").replace(r"\w", "[0-9A-Za-z_]").replace(r"\d", "[0-9]");
    Regex::new(&source).expect("the patterns are constants")
}

static CLUE: Pattern = Pattern::new(|| {
    pattern(
        r#"(?x)
        HTTP/\d(?:\.\d)?\ (?<reply>[1-5]\d\d)\b
        | \d[.,]\d{3}\ (?<after_time>-\ |\{)
        | (?: \b[45]\d\d\ (?:-\ )?\{
            | \b(?: Error\ code | API\ Error | (?: API | APIStatus | RateLimit | Overloaded | InternalServer
                | BadRequest | Authentication | PermissionDenied | NotFound | Conflict | RequestTooLarge
                | UnprocessableEntity | ServiceUnavailable | DeadlineExceeded )Error )
              [:(\ ]+ ["']? (?:Request\ rejected\ \()? [45]\d\d\b [-)·:\ ]* \{?
          )(?<headline>)
        | \b(?<key>(?i: anthropic-[\w-]+ | retry-after(?:-ms)? | x-should-retry | paceline-cause | date
            | status(?:_?code)? )) ["']? :\ * (?<bare>\w[\w:+.-]*(?:,\ \d\d\ \w{3}\ \d{4}\ [\d:]{8}\ GMT)?)
        | \b(?<name>[\w-]+) ["']? \ ?(?:=>|[:=,])\ * \[? b? (?<quote>["'`])
        | (?<nested>[:=>]\ *)?\{
        | \},?"#,
    )
});

pub enum Clue<'a> {
    /// An HTTP status line.
    Reply(u16),
    /// A status as an SDK prints it, and the rest of the line unless that is a body.
    Headline(u16, Option<&'a str>),
    /// The end of a time, whose milliseconds could pass for a status.
    Time,
    Field(&'a str, String),
    Open {
        is_value: bool,
    },
    Close {
        has_comma: bool,
    },
}

/// Takes the next clue off the front of `text`.
pub fn next_clue<'a>(text: &mut &'a str) -> Option<Clue<'a>> {
    static STATUS: Pattern = Pattern::new(|| pattern(r"\d{3}"));
    let whole = *text;
    let found = CLUE.captures(whole)?;
    let all = found.get(0)?;
    let part = |name| found.name(name).map(|part| part.as_str());
    *text = &whole[all.end()..];
    Some(if let Some(status) = part("reply") {
        Clue::Reply(status.parse().ok()?)
    } else if part("after_time") == Some("- ") {
        Clue::Time
    } else if part("headline").is_some() {
        let status = STATUS.find(all.as_str())?.as_str().parse().ok()?;
        if all.as_str().ends_with('{') {
            *text = &whole[all.end() - 1..];
            Clue::Headline(status, None)
        } else {
            Clue::Headline(status, Some(std::mem::take(text)))
        }
    } else if let Some(key) = part("key") {
        Clue::Field(key, part("bare")?.into())
    } else if let Some(name) = part("name") {
        // After a comma comes the next key, except in a list of (name, value) headers.
        let is_next_key = all.as_str().contains(',') && !is_header(name);
        Clue::Field(name, if is_next_key { String::new() } else { unquote(text, part("quote")?) })
    } else if all.as_str().ends_with('{') {
        Clue::Open { is_value: part("nested").is_some() }
    } else {
        Clue::Close { has_comma: all.as_str().ends_with(',') }
    })
}

/// Whether a header bears on the cause or the headroom. No other is kept.
pub fn is_header(name: &str) -> bool {
    static NAME: Pattern = Pattern::new(|| {
        pattern(
            "(?i)^(anthropic-(ratelimit|fast)-.{1,40}|retry-after(-ms)?|x-should-retry|paceline-cause|date)$",
        )
    });
    NAME.is_match(name)
}

/// Takes a string up to its closing quote, or to the end if it was cut short, less one level of escapes.
fn unquote(text: &mut &str, quote: &str) -> String {
    let mut letters = text.chars();
    let mut value = String::new();
    while let Some(letter) = letters.next().filter(|&letter| !quote.starts_with(letter)) {
        value.push(match (letter == '\\').then(|| letters.next()).flatten() {
            None => letter,
            Some('n') => '\n',
            Some('r' | 't') => ' ',
            Some('u') => {
                let code = u32::from_str_radix(&letters.by_ref().take(4).collect::<String>(), 16);
                code.ok().and_then(char::from_u32).unwrap_or(char::REPLACEMENT_CHARACTER)
            }
            Some(escaped) => escaped,
        });
    }
    *text = letters.as_str();
    value
}

/// The parts of an error's body, as far as they are known.
#[derive(Default)]
pub struct Body {
    pub kind: Option<String>,
    pub code: Option<String>,
    pub message: Option<String>,
}

/// Newer SDKs print `message (error_code: …, request_id: …, path: …, type: …)`.
static TRAILER: Pattern = Pattern::new(|| {
    pattern(
        r"(?x) \ \( (?:error_code:\ (?<code>[\w.-]+),\ )?
        (?: (?:request_id|workspace_id|path):\ [^\ ,()]+ (?:,\ )? )+ (?:type:\ (?<kind>\w+))? \)",
    )
});

pub fn read_message(text: &str) -> Body {
    let trailer = TRAILER.captures(text);
    let part = |name| Some(trailer.as_ref()?.name(name)?.as_str().to_owned());
    let end = trailer.as_ref().and_then(|found| found.get(0)).map_or(text.len(), |found| found.start());
    Body { kind: part("kind"), code: part("code"), message: Some(text[..end].trim().replace(r"\'", "'")) }
}

/// An error that is only words, and the status that goes with them. A failed connection has none.
pub fn read_prose(line: &str) -> Option<(Option<u16>, Body)> {
    // These only find where a message starts; `read_refusal` says what it means.
    static SENTENCE: Pattern = Pattern::new(|| {
        pattern(
            r#"(?x)
            (?<busy> (?:^\ *|API\ Error:\ |\b529\ )Overloaded\.?\ *$ )
            | (?<retrying> \b(?<stated>[45]\d\d):?\ [\w\ -]+ ) \)?\ ·\ Retrying
            | (?<unavailable> (?:ServiceUnavailable|ModelNotReady)Exception\b )
            | ^\ *429:?\ Too\ Many\ Requests\.?$ | ThrottlingException\b | Too\ many\ (?:tokens|requests),\ please\ wait | Quota\ exceeded\ for\ aiplatform
            | You.ve\ hit\ your\ limit | Server\ is\ temporarily\ limiting\ requests | Budget\ has\ been\ exceeded
            | (?<spent> You\ have\ reached\ your\ [\w\ ]*API\ usage | Your\ credit\ balance\ is\ too\ low )
            | (?<connection> (?:\bAPI(?:Connection|Timeout|ConnectionTimeout)Error[:(]|API\ Error:\ )[\ "']*
                    (?:Connection|Request\ (?:to|timed))
                | ^(?:Connection\ to\ \S+\ failed:|Request\ to\ \S+\ timed\ out|Connection\ error\.$)
                | (?:Connection|Request)\ to\ \S*anthropic\S*\ (?:failed|timed\ out)
                | ^Request\ timed\ out(?:\.$|\ or\ interrupted) | \bcurl:\ \((?:6|7|18|28|35|52|56|60)\) )
            | (?<edge> upstream\ connect\ error\ or )
            | This\ request\ would\ exceed | Number\ of\ (?:concurrent|request)[\w\ ]*\ has\ exceeded
            | your\ (?:organization.s\ )?rate\ limit\ of\ \d | the\ rate\ limit\ for\ your\ organization
            | (?:Extra\ usage\ is|Usage\ credits\ are)\ required | (?:^|API\ Error:\ )Rate\ limit(?:ed|\ reached)\.?$
            | \bPaceline:\ (?:the|it)\ "#,
        )
    });
    static STATUS: Pattern = Pattern::new(|| pattern(r#"(?:^|[ "'(])([45]\d\d) "#));
    let mut body = read_message(line);
    let text = body.message.take()?;
    let is_an_sdks =
        line.contains("path: /v1/") && TRAILER.is_match(line) || text.ends_with("status code (no body)");
    let (status, start) = if let Some(usual) = body.kind.as_deref().and_then(status_of_error_type) {
        // A log's prefix has numbers too, so only one of the type's own class is taken for the status.
        let stated = |found: Captures| Some((found[1].parse::<u16>().ok()?, found.get(0)?.end()));
        let mut stated = STATUS.captures_iter(&text).filter_map(stated);
        let stated = stated.find(|&(status, _)| status == usual || (usual == 500 && status > 500));
        let after_prefix = text.rfind(": ").filter(|_| usual == 529).map_or(0, |at| at + 2);
        stated.map_or((Some(usual), after_prefix), |(status, end)| (Some(status), end))
    } else if let Some(found) = STATUS.captures(&text).filter(|_| is_an_sdks) {
        (found[1].parse().ok(), found.get(0)?.end())
    } else {
        let found = SENTENCE.captures(&text)?;
        let stated = found.name("stated").and_then(|status| status.as_str().parse().ok());
        let statuses = [
            ("retrying", stated),
            ("unavailable", Some(503)),
            ("busy", Some(529)),
            ("spent", Some(400)),
            ("edge", Some(503)),
            ("connection", None),
        ];
        let status = statuses.into_iter().find(|(name, _)| found.name(name).is_some());
        (status.map_or(Some(429), |(_, status)| status), found.get(0)?.start())
    };
    Some((status, Body { message: Some(text[start..].trim().into()), ..body }))
}
