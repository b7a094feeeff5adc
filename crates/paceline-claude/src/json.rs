//! A borrowed JSON tree, read in one pass.
//!
//! `serde_json`'s tree copies every string, and refuses lone surrogates, huge numbers and deep nesting, all
//! of which callers send. Its `RawValue` accepts them, at the price of one pass per level. So containers and
//! strings are read here, and the rest is left to `RawValue`.

use std::{borrow::Cow, ops::Index};

use serde::Deserialize;
use serde_json::value::RawValue;

/// Deeper containers stay unread, which bounds every recursion over the tree.
const MAX_DEPTH: usize = 48;
/// Once this many values are read, the root's members stay unread, which bounds the tree's memory.
const MAX_VALUES: usize = 1 << 20;
const MAX_ROOT_MEMBERS: usize = 4096;

/// Lookups never fail: what is missing or of another type reads as null or empty.
#[derive(Debug, PartialEq)]
pub(crate) enum Json<'a> {
    Null,
    Text(Cow<'a, str>),
    List(Vec<Json<'a>>),
    Object(Vec<(Cow<'a, str>, Json<'a>)>),
    /// A number, a boolean or an unread container, as written.
    Raw(&'a str),
}

impl<'a> Json<'a> {
    /// Null unless `bytes` are JSON.
    pub fn parse(bytes: &'a [u8]) -> Self {
        let Ok(rest) = str::from_utf8(bytes) else { return Self::Null };
        let mut parser = Parser { rest, values: 0 };
        parser.value(0).filter(|_| parser.rest.trim_ascii().is_empty()).unwrap_or(Self::Null)
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub fn is_true(&self) -> bool {
        matches!(self, Self::Raw("true"))
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn text(&self) -> &str {
        self.as_str().unwrap_or("")
    }

    pub fn count(&self) -> Option<u64> {
        let Self::Raw(raw) = self else { return None };
        raw.parse::<f64>().ok().filter(|count| (0.0..=1e12).contains(count)).map(|count| count as u64)
    }

    /// A list's items. Any other value stands for a list of one, as a string does for one text block.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::Null => &[],
            Self::List(items) => items,
            other => std::slice::from_ref(other),
        }
    }

    pub fn members(&self) -> &[(Cow<'a, str>, Self)] {
        if let Self::Object(members) = self { members } else { &[] }
    }

    /// The `type` member.
    pub fn kind(&self) -> &str {
        self["type"].text()
    }
}

impl Index<&str> for Json<'_> {
    type Output = Self;

    /// The last of duplicate keys wins, as in most parsers.
    fn index(&self, key: &str) -> &Self {
        self.members().iter().rfind(|(name, _)| name == key).map_or(const { &Json::Null }, |(_, value)| value)
    }
}

struct Parser<'a> {
    rest: &'a str,
    values: usize,
}

impl<'a> Parser<'a> {
    fn value(&mut self, depth: usize) -> Option<Json<'a>> {
        self.values += 1;
        if depth > 1 && self.values > MAX_VALUES {
            return None;
        }
        let start = self.rest.trim_ascii_start();
        let container = match start.as_bytes().first()? {
            b'"' => return self.string().map(Json::Text),
            b'{' if depth < MAX_DEPTH => self.object(depth),
            b'[' if (1..MAX_DEPTH).contains(&depth) => self.list(depth),
            _ => return self.raw(start),
        };
        if container.is_none() && depth == 1 { self.raw(start) } else { container }
    }

    fn raw(&mut self, start: &'a str) -> Option<Json<'a>> {
        let raw = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(start)).ok()?.get();
        self.rest = start.get(raw.len()..)?;
        Some(if raw == "null" { Json::Null } else { Json::Raw(raw) })
    }

    fn list(&mut self, depth: usize) -> Option<Json<'a>> {
        let mut items = Vec::new();
        self.sequence('[', ']', |parser| parser.value(depth + 1).map(|item| items.push(item)))?;
        Some(Json::List(items))
    }

    fn object(&mut self, depth: usize) -> Option<Json<'a>> {
        let mut members = Vec::new();
        self.sequence('{', '}', |parser| {
            let key = parser.string()?;
            parser.eat(':')?;
            let value = parser.value(depth + 1)?;
            if depth > 0 || members.len() < MAX_ROOT_MEMBERS {
                members.push((key, value));
            }
            Some(())
        })?;
        Some(Json::Object(members))
    }

    fn sequence(
        &mut self,
        open: char,
        close: char,
        mut item: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        self.eat(open)?;
        if self.eat(close).is_some() {
            return Some(());
        }
        loop {
            item(self)?;
            if self.eat(',').is_none() {
                return self.eat(close);
            }
        }
    }

    fn eat(&mut self, mark: char) -> Option<()> {
        self.rest = self.rest.trim_ascii_start().strip_prefix(mark)?;
        Some(())
    }

    fn string(&mut self) -> Option<Cow<'a, str>> {
        self.eat('"')?;
        let mut unescaped = String::new();
        loop {
            let (plain, rest) = self.rest.split_at(plain_length(self.rest.as_bytes())?);
            self.rest = &rest[1..];
            let is_end = rest.starts_with('"');
            if is_end && unescaped.is_empty() {
                return Some(Cow::Borrowed(plain));
            }
            if unescaped.is_empty() {
                unescaped.reserve(self.rest.len().min(256));
            }
            unescaped.push_str(plain);
            if is_end {
                return Some(Cow::Owned(unescaped));
            }
            unescaped.push(self.escape()?);
        }
    }

    fn escape(&mut self) -> Option<char> {
        let (letter, rest) = self.rest.split_at_checked(1)?;
        self.rest = rest;
        Some(match letter.as_bytes()[0] {
            b'n' => '\n',
            b't' => '\t',
            b'r' => '\r',
            b'b' => '\u{8}',
            b'f' => '\u{c}',
            mark @ (b'"' | b'\\' | b'/') => mark.into(),
            b'u' => {
                let (first, rest) = code_unit(rest)?;
                self.rest = rest;
                if (0xD800..0xDC00).contains(&first)
                    && let Some((second @ 0xDC00..0xE000, rest)) =
                        rest.strip_prefix("\\u").and_then(code_unit)
                {
                    self.rest = rest;
                    return char::decode_utf16([first, second]).next()?.ok();
                }
                char::from_u32(first.into()).unwrap_or(char::REPLACEMENT_CHARACTER)
            }
            _ => return None,
        })
    }
}

/// The bytes before the next quote or backslash. In code these come too often for `memchr` to pay off.
fn plain_length(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let words = bytes.as_chunks().0.iter().take(8);
    let searched = 8 * words.len();
    for (index, word) in words.enumerate() {
        let marks = [b'"', b'\\'].map(|mark| u64::from_le_bytes(*word) ^ (ONES * u64::from(mark)));
        let [quotes, backslashes] = marks.map(|word| word.wrapping_sub(ONES) & !word & (ONES << 7));
        if quotes | backslashes != 0 {
            return Some(8 * index + (quotes | backslashes).trailing_zeros() as usize / 8);
        }
    }
    memchr::memchr2(b'"', b'\\', &bytes[searched..]).map(|at| searched + at)
}

fn code_unit(text: &str) -> Option<(u16, &str)> {
    let (digits, rest) = text.split_at_checked(4)?;
    Some((u16::from_str_radix(digits, 16).ok()?, rest))
}
