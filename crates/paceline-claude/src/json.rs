//! A borrowed JSON tree, read in one pass.
//!
//! `serde_json`'s tree copies every string, and refuses lone surrogates, huge numbers and deep nesting, all
//! of which callers send. Its `RawValue` accepts them, at the price of one pass per level. So containers and
//! strings are read here, and the rest is left to `RawValue`.

use std::{borrow::Cow, ops::Index};

use serde::Deserialize;
use serde_json::value::RawValue;
use simdutf8::basic::from_utf8;
use wide::u8x32;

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
        Self::parse_with(bytes, None)
    }

    /// The items of the root's `messages` that are `known` stay unread.
    pub fn parse_with(bytes: &'a [u8], known: Option<&mut dyn KnownItems<'a>>) -> Self {
        let Ok(rest) = from_utf8(bytes) else { return Self::Null };
        let mut parser = Parser { rest, values: 0, unescaped: Vec::new(), known, is_in_messages: false };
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

/// Is shown each item of a list, and may know it from an earlier time.
pub(crate) trait KnownItems<'a> {
    fn begin(&mut self);
    /// The item with which `rest` begins, if it need not be parsed.
    fn skip(&mut self, rest: &'a str) -> Option<&'a str>;
    fn on_parsed(&mut self, item: &'a str);
}

struct Parser<'a, 'k> {
    known: Option<&'k mut dyn KnownItems<'a>>,
    is_in_messages: bool,
    rest: &'a str,
    values: usize,
    /// The string that is being read.
    unescaped: Vec<u8>,
}

impl<'a> Parser<'a, '_> {
    fn value(&mut self, depth: usize) -> Option<Json<'a>> {
        self.values += 1;
        if depth > 1 && self.values > MAX_VALUES {
            return None;
        }
        let start = self.rest.trim_ascii_start();
        let container = match start.as_bytes().first()? {
            b'"' => return self.string().map(Json::Text),
            b'{' if depth < MAX_DEPTH => self.object(depth),
            b'[' if depth == 1 && self.is_in_messages => self.messages(),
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

    fn messages(&mut self) -> Option<Json<'a>> {
        let mut items = Vec::new();
        self.known.as_mut()?.begin();
        self.sequence('[', ']', |parser| parser.message().map(|item| items.push(item)))?;
        Some(Json::List(items))
    }

    fn message(&mut self) -> Option<Json<'a>> {
        let start = self.rest.trim_ascii_start();
        if let Some(item) = self.known.as_mut()?.skip(start).filter(|_| self.values < MAX_VALUES) {
            self.values += 1;
            self.rest = &start[item.len()..];
            return Some(Json::Raw(item));
        }
        let item = self.value(2)?;
        self.known.as_mut()?.on_parsed(&start[..start.len() - self.rest.len()]);
        Some(item)
    }

    fn object(&mut self, depth: usize) -> Option<Json<'a>> {
        let mut members = Vec::new();
        self.sequence('{', '}', |parser| {
            let key = parser.string()?;
            parser.eat(':')?;
            if depth == 0 {
                parser.is_in_messages = key == "messages" && parser.known.is_some();
            }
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
        let (plain, rest) = self.rest.split_at(memchr::memchr2(b'"', b'\\', self.rest.as_bytes())?);
        if let Some(rest) = rest.strip_prefix('"') {
            self.rest = rest;
            return Some(Cow::Borrowed(plain));
        }
        self.unescaped.clear();
        let text = self.rest;
        let mut at = 0;
        loop {
            at += copy_plain(&text.as_bytes()[at..], &mut self.unescaped);
            match text.as_bytes()[at..] {
                [b'"', ..] => break,
                [b'\\', letter, ..] if ESCAPES[usize::from(letter)] != 0 => {
                    self.unescaped.push(ESCAPES[usize::from(letter)]);
                    at += 2;
                }
                [b'\\', b'u', ..] => {
                    let (character, rest) = character(&text[at + 2..])?;
                    self.unescaped.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
                    at = text.len() - rest.len();
                }
                _ => return None,
            }
        }
        self.rest = &text[at + 1..];
        Some(Cow::Owned(from_utf8(&self.unescaped).ok()?.to_owned()))
    }
}

/// What each letter stands for after a backslash, or zero.
const ESCAPES: [u8; 256] = {
    let letters = br#"ntrbf"\/"#;
    let meanings = b"\n\t\r\x08\x0c\"\\/";
    let mut table = [0; 256];
    let mut index = 0;
    while index < letters.len() {
        table[letters[index] as usize] = meanings[index];
        index += 1;
    }
    table
};

/// Copies up to the next quote or backslash, and gives the length. In source code these come so often that
/// `memchr` and a copy of any length cost several times as much as whole blocks that are cut back.
fn copy_plain(bytes: &[u8], to: &mut Vec<u8>) -> usize {
    let start = to.len();
    let (blocks, rest) = bytes.as_chunks::<32>();
    for block in blocks {
        to.extend_from_slice(block);
        let marks = u8x32::from_array(*block);
        let marks = (marks.simd_eq(u8x32::splat(b'"')) | marks.simd_eq(u8x32::splat(b'\\'))).to_bitmask();
        if marks != 0 {
            to.truncate(to.len() - block.len() + marks.trailing_zeros() as usize);
            return to.len() - start;
        }
    }
    to.extend(rest.iter().take_while(|byte| !b"\"\\".contains(byte)));
    to.len() - start
}

/// Reads what follows a `\u`, with the second half of a surrogate pair.
fn character(text: &str) -> Option<(char, &str)> {
    let (first, rest) = code_unit(text)?;
    if (0xD800..0xDC00).contains(&first)
        && let Some((second @ 0xDC00..0xE000, rest)) = rest.strip_prefix("\\u").and_then(code_unit)
    {
        return Some((char::decode_utf16([first, second]).next()?.ok()?, rest));
    }
    Some((char::from_u32(first.into()).unwrap_or(char::REPLACEMENT_CHARACTER), rest))
}

fn code_unit(text: &str) -> Option<(u16, &str)> {
    // Rust would take a sign before the digits, and JSON does not.
    let (digits, rest) = text.split_at_checked(4).filter(|_| !text.starts_with('+'))?;
    Some((u16::from_str_radix(digits, 16).ok()?, rest))
}
