//! HTTP/1.1 by hand, so that no library tidies what the gateway is sent or what it sends.

use std::{
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::mpsc::{Receiver, channel},
    thread,
};

use super::PATIENCE;

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Message {
    pub fn request(method: &str, target: &str) -> Self {
        Self { line: format!("{method} {target} HTTP/1.1"), ..Self::default() }.with("host", "gateway.test")
    }

    /// It closes its connection, so that each attempt arrives on a new one.
    pub fn reply(status: u16) -> Self {
        Self { line: format!("HTTP/1.1 {status} Scripted"), ..Self::default() }.with("connection", "close")
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.to_owned(), value.to_string()));
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.retain(|header| header.0 != name);
        self
    }

    pub fn with_key(self, key: &str) -> Self {
        self.without("x-api-key").with("x-api-key", key)
    }

    pub fn with_body(self, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { body: body.clone(), ..self.without("content-length").with("content-length", body.len()) }
    }

    pub fn chunked(self) -> Self {
        Self { body: Vec::new(), ..self.without("content-length").with("transfer-encoding", "chunked") }
    }

    pub fn status(&self) -> u16 {
        self.line[9..12].parse().unwrap()
    }

    /// Repeated values are joined by `|`, and an absent header is empty.
    pub fn header(&self, name: &str) -> String {
        let values = self.headers.iter().filter(|header| header.0 == name);
        values.map(|header| header.1.as_str()).collect::<Vec<_>>().join("|")
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }
}

/// One end of a connection.
pub struct Peer<S = TcpStream>(pub BufReader<S>);

impl Peer {
    pub fn connect(address: SocketAddr) -> Self {
        Self::over(TcpStream::connect(address).unwrap())
    }

    pub fn over(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(stream))
    }

    /// Returns once the other end has noticed.
    pub fn hang_up(mut self) {
        self.0.get_ref().shutdown(Shutdown::Write).unwrap();
        self.assert_closed();
    }
}

impl<S: Read + Write> Peer<S> {
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    pub fn send(&mut self, message: &Message) -> &mut Self {
        let headers: String =
            message.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        self.write([format!("{}\r\n{headers}\r\n", message.line).as_bytes(), &message.body].concat())
    }

    /// An empty chunk ends the body.
    pub fn send_chunk(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.write([format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
    }

    fn read_line(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.0.read_line(&mut line).unwrap(), 0, "the connection was closed");
        line.trim_end().to_owned()
    }

    fn read_bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn read_head(&mut self) -> Message {
        let mut message = Message { line: self.read_line(), ..Message::default() };
        while let Some((name, value)) = self.read_line().split_once(':') {
            message = message.with(&name.to_lowercase(), value.trim());
        }
        message
    }

    pub fn read_chunk(&mut self) -> Vec<u8> {
        let size = usize::from_str_radix(&self.read_line(), 16).unwrap();
        let chunk = self.read_bytes(size);
        self.read_line();
        chunk
    }

    /// However they are split into chunks.
    #[track_caller]
    pub fn assert_receives(&mut self, expected: impl AsRef<[u8]>) {
        let mut received = self.read_chunk();
        while received.len() < expected.as_ref().len() {
            received.extend(self.read_chunk());
        }
        assert_eq!(received.escape_ascii().to_string(), expected.as_ref().escape_ascii().to_string());
    }

    pub fn read(&mut self) -> Message {
        let mut message = self.read_head();
        message.body = if message.header("transfer-encoding") == "chunked" {
            std::iter::repeat_with(|| self.read_chunk())
                .take_while(|chunk| !chunk.is_empty())
                .collect::<Vec<_>>()
                .concat()
        } else {
            self.read_bytes(message.header("content-length").parse().unwrap_or(0))
        };
        message
    }

    /// With nothing more sent.
    #[track_caller]
    pub fn assert_closed(&mut self) {
        let rest =
            self.0.fill_buf().map(|rest| rest.escape_ascii().to_string()).map_err(|error| error.kind());
        assert!(matches!(rest.as_deref(), Ok("") | Err(ErrorKind::ConnectionReset)), "{rest:?}");
    }
}

/// An upstream that does what the test says, when it says so.
pub struct Api {
    pub address: SocketAddr,
    connections: Receiver<TcpStream>,
}

impl Api {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, (sender, connections)) = (listener.local_addr().unwrap(), channel());
        thread::spawn(move || listener.incoming().flatten().try_for_each(|stream| sender.send(stream)));
        Self { address, connections }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    #[track_caller]
    pub fn accept(&self) -> Peer {
        Peer::over(self.connections.recv_timeout(PATIENCE).expect("no call reached the API"))
    }

    pub fn connections(self) -> impl Iterator<Item = TcpStream> {
        self.connections.into_iter()
    }

    /// The next call, read and not yet answered.
    #[track_caller]
    pub fn hold(&self) -> Peer {
        let mut peer = self.accept();
        peer.read();
        peer
    }

    /// Answers the next call, and gives its request.
    #[track_caller]
    pub fn answer(&self, reply: &Message) -> Message {
        let mut peer = self.accept();
        let request = peer.read();
        peer.send(reply);
        request
    }

    #[track_caller]
    pub fn assert_idle(&self) {
        assert!(self.connections.try_recv().is_err(), "a call reached the API");
    }
}
