//! A connection on which errors are expected, and so are returned.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::TcpStream,
    time::Duration,
};

use crate::support::Message;

pub struct Line(BufReader<TcpStream>);

impl Line {
    pub fn over(stream: TcpStream, patience: Option<Duration>) -> Self {
        _ = (stream.set_nodelay(true), stream.set_read_timeout(patience), stream.set_write_timeout(patience));
        Self(BufReader::new(stream))
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.0.get_mut().write_all(bytes.as_ref())
    }

    fn read_line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        line.strip_suffix("\r\n").map(str::to_owned).ok_or(ErrorKind::UnexpectedEof.into())
    }

    pub fn read_head(&mut self) -> io::Result<Message> {
        let mut message = Message { line: self.read_line()?, ..Message::default() };
        while let Some((name, value)) = self.read_line()?.split_once(": ") {
            message = message.with(name, value);
        }
        Ok(message)
    }

    /// An error unless its framing says that it is whole. What did come is kept either way.
    pub fn read_body(&mut self, message: &mut Message) -> io::Result<()> {
        if let Ok(length) = message.header("content-length").parse() {
            return self.read_bytes(length, &mut message.body);
        }
        loop {
            let length = u64::from_str_radix(&self.read_line()?, 16).map_err(io::Error::other)?;
            self.read_bytes(length, &mut message.body)?;
            self.read_line()?;
            if length == 0 {
                return Ok(());
            }
        }
    }

    fn read_bytes(&mut self, length: u64, into: &mut Vec<u8>) -> io::Result<()> {
        let read = (&mut self.0).take(length).read_to_end(into)?;
        if read as u64 == length { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }

    pub fn hang_up(self, is_abrupt: bool) {
        if is_abrupt {
            _ = tokio::net::TcpSocket::from_std_stream(self.0.into_inner()).set_zero_linger();
        }
    }
}
