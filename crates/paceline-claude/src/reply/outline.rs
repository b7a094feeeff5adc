//! A JSON reply without its content, which is all that can be large.

const USUAL_BYTES: usize = 1 << 10;
/// A reply whose outline is larger yields no usage.
const MAX_OUTLINE_BYTES: usize = 256 << 10;

/// Keeps a JSON object as it passes, with the lists among its own members emptied.
#[derive(Default)]
pub(super) struct Outline {
    kept: Vec<u8>,
    depth: usize,
    in_list: bool,
    in_string: bool,
    after_backslash: bool,
    is_over: bool,
}

impl Outline {
    /// Returns the outline once, when the object closes.
    pub fn feed(&mut self, mut bytes: &[u8]) -> Option<&[u8]> {
        self.kept.reserve(bytes.len().min(USUAL_BYTES));
        while !self.is_over {
            if self.in_string && !self.after_backslash {
                let (plain, rest) =
                    bytes.split_at(memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len()));
                if !self.in_list {
                    self.is_over = self.kept.len() + plain.len() >= MAX_OUTLINE_BYTES;
                    if self.is_over {
                        return None;
                    }
                    self.kept.extend_from_slice(plain);
                }
                bytes = rest;
            }
            let &byte = bytes.split_off_first()?;
            let was_in_list = self.in_list;
            let is_closed = self.step(byte);
            if !(was_in_list && self.in_list) {
                self.kept.push(byte);
            }
            self.is_over = is_closed || self.kept.len() == MAX_OUTLINE_BYTES;
            if is_closed {
                return Some(&self.kept);
            }
        }
        None
    }

    pub fn is_open(&self) -> bool {
        self.depth > 0 && !self.is_over
    }

    /// Whether `byte` closes the whole object.
    fn step(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.after_backslash => self.after_backslash = false,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => self.after_backslash = byte == b'\\',
            b'{' | b'[' => {
                self.in_list |= self.depth == 1 && byte == b'[';
                self.depth += 1;
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                self.in_list &= self.depth > 1;
                return self.depth == 0;
            }
            _ => {}
        }
        false
    }
}
