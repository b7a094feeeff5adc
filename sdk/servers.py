"""Runs the real binary as an emulator or a gateway, on free loopback ports."""

import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

FREE_PORT = "127.0.0.1:0"
START_WITHIN_SECONDS = 30


def binary() -> str:
    return os.environ.get("PACELINE_BINARY", str(Path(__file__).parents[1] / "target/debug/paceline"))


def emulator(flags: str = "") -> AbstractContextManager[str]:
    return _server("emulate", *flags.split())


@contextmanager
def gateway(upstream: str, settings: str = "") -> Iterator[str]:
    """A gateway that remembers nothing from earlier runs. `settings` is TOML."""
    with tempfile.TemporaryDirectory() as state:
        config = Path(state, "paceline.toml")
        config.write_text(settings)
        flags = ["--admin", FREE_PORT, "--upstream", upstream, "--state-dir", state, "--config", str(config)]
        with _server("serve", *flags) as url:
            yield url


def stats(emulator_url: str) -> Any:
    with urllib.request.urlopen(f"{emulator_url}/emulator/stats", timeout=30) as reply:
        return json.load(reply)


@contextmanager
def _server(*arguments: str) -> Iterator[str]:
    # A file, since a pipe that nobody drains would block the server once full.
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([binary(), *arguments, "--listen", FREE_PORT], stderr=log)
        try:
            yield _logged_url(process, Path(log.name))
        except Exception as error:
            error.add_note(f"paceline {arguments[0]} logged:\n{Path(log.name).read_text()}")
            raise
        finally:
            process.kill()
            process.wait()


def _logged_url(process: subprocess.Popen[bytes], log: Path) -> str:
    give_up = time.monotonic() + START_WITHIN_SECONDS
    while process.poll() is None and time.monotonic() < give_up:
        if found := re.search(r" on (http://[\d.]+:\d+)\D", log.read_text()):
            return found[1]
        time.sleep(0.02)
    raise RuntimeError("paceline did not start")
