"""Runs the real binary as an emulator or a gateway, and Redis, on free loopback ports."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

FREE_PORT = "127.0.0.1:0"
URL = r"https?://[\d.]+:\d+"
START_WITHIN_SECONDS = 30


def binary() -> str:
    return os.environ.get("PACELINE_BINARY", str(Path(__file__).parents[1] / "target/debug/paceline"))


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    url: str
    admin: str | None
    log: Path = Path(os.devnull)
    state_directory: str | None = None

    def status(self) -> Any:
        return _get(f"{self.admin}/api/status")


@contextmanager
def emulator(flags: str = "") -> Iterator[str]:
    with server("emulate", *flags.split()) as running:
        yield running.url


@contextmanager
def gateway(upstream: str, settings: str = "") -> Iterator[str]:
    with node(upstream, settings) as running:
        yield running.url


@contextmanager
def node(upstream: str, settings: str = "", redis: str | None = None) -> Iterator[Server]:
    """A gateway that remembers nothing from earlier runs. `settings` is TOML."""
    with tempfile.TemporaryDirectory() as state:
        config = Path(state, "paceline.toml")
        config.write_text(settings)
        flags = ["--admin", FREE_PORT, "--upstream", upstream, "--state-dir", state, "--config", str(config)]
        with server("serve", *flags, *(["--redis", redis] if redis else [])) as running:
            yield replace(running, state_directory=state)


class Redis:
    """Stores nothing on disk, so it is empty each time it starts."""

    def __init__(self) -> None:
        self._port = lasting_port()
        self.url = f"redis://127.0.0.1:{self._port}"

    def start(self) -> None:
        with tempfile.NamedTemporaryFile() as log, tempfile.TemporaryDirectory() as empty:
            flags = ["--bind", "127.0.0.1", "--port", str(self._port), "--save", ""]
            self.process = subprocess.Popen(["redis-server", *flags], stdout=log, cwd=empty)
            _await_log(self.process, Path(log.name), "Ready to accept connections")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def stats(emulator_url: str) -> Any:
    return _get(f"{emulator_url}/emulator/stats")


def _get(url: str) -> Any:
    with urllib.request.urlopen(url, timeout=30) as reply:
        return json.load(reply)


def require_only_loopback() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this network has more than loopback; use the command in scripts/")


def lasting_port() -> int:
    """Below those that the kernel hands out, so that it stays free while its server is down."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := random.randrange(10_000, 32_000)))
            return port


@contextmanager
def server(*arguments: str, variables: dict[str, str] | None = None) -> Iterator[Server]:
    # A file, since a pipe that nobody drains would block the server once full.
    with tempfile.NamedTemporaryFile() as log:
        environment = {**os.environ, **(variables or {})}
        process = subprocess.Popen([binary(), *arguments, "--listen", FREE_PORT], stderr=log, env=environment)
        try:
            found = _await_log(process, Path(log.name), rf" on ({URL})(?:.* dashboard at ({URL}))?.*\n")
            yield Server(process, found[1], found[2], Path(log.name))
        except Exception as error:
            error.add_note(f"paceline {arguments[0]} logged:\n{Path(log.name).read_text()}")
            raise
        finally:
            process.kill()
            process.wait()


def _await_log(process: subprocess.Popen[bytes], log: Path, pattern: str) -> re.Match[str]:
    give_up = time.monotonic() + START_WITHIN_SECONDS
    while process.poll() is None and time.monotonic() < give_up:
        if found := re.search(pattern, log.read_text()):
            return found
        time.sleep(0.02)
    process.kill()
    raise RuntimeError(f"{process.args!r} did not start:\n{log.read_text()}")
