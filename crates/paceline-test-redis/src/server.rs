//! One server process.

use std::{
    env,
    fs::{self, File},
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command},
    time::Duration,
};

use redis::{Client, FromRedisValue, IntoConnectionInfo, RedisConnectionInfo, RedisResult};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tempfile::TempDir;

use crate::wait_until;

pub struct Server {
    process: Process,
    port: u16,
    password: Option<String>,
    is_sentinel: bool,
    folder: TempDir,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Server {
    pub fn start() -> Self {
        Self::with_config(None, "")
    }

    pub fn with_password(password: &str) -> Self {
        Self::with_config(Some(password), "")
    }

    /// `config` is lines of `redis.conf`, in which `{spare_port}` stands for a second free port.
    pub fn with_config(password: Option<&str>, config: &str) -> Self {
        let is_sentinel = config.starts_with("sentinel ");
        let login = password.map(|password| format!("requirepass {password:?}\n")).unwrap_or_default();
        let storage = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0\n" };
        let mut failure = String::new();
        // Another process may take a port between our look and the server's start.
        for _ in 0..5 {
            let folder = TempDir::new().unwrap();
            let port = free_port();
            let config = config.replace("{spare_port}", &free_port().to_string());
            let config = format!("bind 127.0.0.1\nport {port}\n{storage}{login}{config}\n");
            fs::write(folder.path().join("redis.conf"), config).unwrap();
            match launch(folder.path(), is_sentinel) {
                Ok(process) => {
                    return Self { process, port, password: password.map(Into::into), is_sentinel, folder };
                }
                Err(output) => failure = output,
            }
        }
        panic!("the server did not start:\n{failure}");
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// `host:port`
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// With the password, if there is one.
    pub fn url(&self) -> String {
        format!("redis://{}{}", self.credentials(), self.address())
    }

    pub(crate) fn credentials(&self) -> String {
        self.password.as_deref().map(|password| format!(":{}@", encode(password))).unwrap_or_default()
    }

    pub fn kill(&mut self) {
        self.process.0.kill().unwrap();
        self.process.0.wait().unwrap();
    }

    /// On the same port, and empty unless the test ran SAVE. Kills it first if need be.
    pub fn restart(&mut self) {
        self.kill();
        self.process = launch(self.folder.path(), self.is_sentinel).unwrap();
    }

    /// Connections are still accepted, and nothing is answered.
    pub fn freeze(&self) {
        let pid = Pid::from_child(&self.process.0);
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    }

    pub fn thaw(&self) {
        kill_process(Pid::from_child(&self.process.0), Signal::CONT).unwrap();
    }

    pub fn flush(&self) {
        self.run(&["FLUSHALL"]);
    }

    #[track_caller]
    pub fn run(&self, command: &[&str]) {
        self.query(command)
    }

    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, command: &[&str]) -> T {
        match self.try_query(command) {
            Ok(reply) => reply,
            Err(error) => panic!("{command:?}: {error}"),
        }
    }

    /// Each command has a connection of its own.
    pub fn try_query<T: FromRedisValue>(&self, command: &[&str]) -> RedisResult<T> {
        let login = RedisConnectionInfo::default().set_skip_set_lib_name();
        let login = self.password.iter().fold(login, RedisConnectionInfo::set_password);
        let server = ("127.0.0.1", self.port).into_connection_info()?.set_redis_settings(login);
        let patience = Duration::from_secs(10);
        let mut connection = Client::open(server)?.get_connection_with_timeout(patience)?;
        connection.set_read_timeout(Some(patience))?;
        redis::Cmd::new().arg(command).query(&mut connection)
    }

    /// One field of INFO, such as `total_connections_received`.
    pub fn info(&self, field: &str) -> Option<String> {
        let all: String = self.query(&["INFO", "everything"]);
        all.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.to_owned()))
    }

    /// How many times a command, named in lower case, has run. Those inside scripts count too.
    pub fn calls(&self, command: &str) -> u64 {
        let figures = self.info(&format!("cmdstat_{command}"));
        figures.map_or(0, |figures| figures.split(['=', ',']).nth(1).unwrap().parse().unwrap())
    }
}

/// Readiness is read from the output, since whatever answers on the port might be another process.
fn launch(folder: &Path, is_sentinel: bool) -> Result<Process, String> {
    let binary = binary();
    let path = folder.join("output");
    let file = File::create(&path).unwrap();
    let child = Command::new(&binary)
        .arg(folder.join("redis.conf"))
        .args(is_sentinel.then_some("--sentinel"))
        .current_dir(folder)
        .stdout(file.try_clone().unwrap())
        .stderr(file)
        .spawn();
    let mut process = Process(child.unwrap_or_else(|error| {
        panic!("cannot run {}: {error}; run scripts/test, or set REDIS_SERVER", binary.display())
    }));
    let output = || fs::read_to_string(&path).unwrap_or_default();
    let is_ready = || output().contains(if is_sentinel { "+monitor" } else { "Ready to accept" });
    wait_until("the server starts", || is_ready() || process.0.try_wait().unwrap().is_some());
    if is_ready() { Ok(process) } else { Err(output()) }
}

fn binary() -> PathBuf {
    let set_up = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.venv/bin/redis-server");
    let fallback = if set_up.exists() { set_up } else { "redis-server".into() };
    env::var_os("REDIS_SERVER").map_or(fallback, Into::into)
}

/// Below the ports that the system hands out, so that no client takes it while a server is down.
fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(12_000..32_000)).take(1_000);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).expect("a free port")
}

pub(crate) fn encode(text: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}
