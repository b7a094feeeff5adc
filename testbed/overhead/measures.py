"""Each measure runs the gateway and nginx in turn, several times, and compares their medians."""

import asyncio
import json
import re
import ssl
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

import trustme

import servers
from servers import Server

from . import bodies, nginx
from .streams import streaming_api

ROUNDS = 3
SECONDS = 3
OPEN_STREAMS = 5_000


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    paceline: float
    nginx: float | None
    # A multiple of nginx's figure where there is one, and otherwise in the unit.
    most: float | None

    @property
    def judged(self) -> float:
        return self.paceline / (self.nginx or 1)


def cpu_us(server: Server) -> float:
    """User and system time of all its threads, from the clock that Linux keeps for each process."""
    return time.clock_gettime_ns(~server.process.pid << 3 | 2) / 1e3


def resident_kb(server: Server) -> int:
    return _number(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if not found:
        raise RuntimeError(f"nothing matches {pattern}")
    return int(found[1])


def _load(server: Server, body: str, connections: int, seconds: int, *pause_ms: str) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(body)
        file.flush()
        script = Path(__file__).with_name("calls.lua")
        flags = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s", "-s", str(script)]
        before = cpu_us(server)
        command = ["wrk", *flags, f"{server.url}/v1/messages", file.name, *pause_ms]
        run = json.loads(subprocess.check_output(command).splitlines()[-1])
    if run["failed"]:
        raise RuntimeError(f"{run['failed']} calls to {server.url} failed")
    # The journal's last rows are part of the cost.
    time.sleep(0.3)
    return {"cpu": (cpu_us(server) - before) / run["calls"], "latency": run["median_us"]}


def _compare(
    body: str, connections: int, figure: str, settings: str = "", certificate: Path | None = None
) -> tuple[float, float]:
    """`settings` are the gateway's."""
    with (
        nginx.instant_api() as api,
        servers.node(api.url, settings) as ours,
        nginx.proxy(api.url, nginx.IN_MEMORY, certificate) as theirs,
    ):
        for server in (ours, theirs):
            _load(server, body, connections, 1)
        rounds = [
            [_load(s, body, connections, SECONDS)[figure] for s in (ours, theirs)] for _ in range(ROUNDS)
        ]
        trust = ssl.create_default_context(cafile=certificate)
        with urllib.request.urlopen(f"{ours.admin}/metrics", context=trust) as reply:
            if lost := _number(r"\npaceline_journal_unwritten_total (\d+)", reply.read().decode()):
                raise RuntimeError(f"the journal lost {lost} rows")
    return median(pair[0] for pair in rounds), median(pair[1] for pair in rounds)


def small() -> list[Figure]:
    return [
        Figure("CPU per call: 4 KB, 32 connections", "µs", *_compare(bodies.question(4_096), 32, "cpu"), 2)
    ]


def latency() -> list[Figure]:
    return [
        Figure(
            "Median latency: 4 KB, one connection", "µs", *_compare(bodies.question(4_096), 1, "latency"), 3
        )
    ]


def tls() -> list[Figure]:
    authority = trustme.CA()
    with tempfile.TemporaryDirectory() as folder:
        pem = Path(folder, "tls.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(str(pem))
        authority.cert_pem.write_to_path(str(pem), append=True)
        costs = _compare(bodies.question(4_096), 32, "cpu", f"tls_cert = '{pem}'\ntls_key = '{pem}'", pem)
    return [Figure("CPU per call: 4 KB, 32 connections over TLS", "µs", *costs, None)]


def large() -> list[Figure]:
    usual, largest = (_compare(bodies.conversation(size), 8, "cpu") for size in (400_000, 4_000_000))
    marked = _compare(bodies.conversation(400_000), 8, "cpu", "auto_cache = true")
    new = _compare(bodies.conversation(400_000, is_new=True), 8, "cpu")
    return [
        Figure("CPU per call: 400 KB conversation, of which the last message is new", "µs", *usual, 3),
        Figure("The same with --auto-cache", "µs", *marked, 4),
        Figure("The same with every message new", "µs", *new, None),
        Figure("CPU per call: 4 MB conversation, of which the last message is new", "µs", *largest, None),
    ]


def delay() -> list[Figure]:
    large_body = bodies.conversation(4_000_000)

    async def p99_ms(is_ours: bool) -> float:
        async with streaming_api() as source:
            with (
                nginx.instant_api(source.url) as api,
                servers.node(api.url)
                if is_ours
                else nginx.proxy(api.url, f"proxy_buffering off; {nginx.IN_MEMORY}") as server,
            ):
                await source.open(server.url, bodies.question(4_096, stream=True), "/stream/v1/messages")
                load = asyncio.create_task(asyncio.to_thread(_load, server, large_body, 1, SECONDS, "20"))
                delays = []
                while not load.done():
                    sent = time.perf_counter()
                    await source.relay_one_event_each()
                    delays.append(1e3 * (time.perf_counter() - sent))
                    await asyncio.sleep(0.002)
                await load
                return quantiles(delays, n=100)[-1]

    rounds = [[asyncio.run(p99_ms(is_ours)) for is_ours in (True, False)] for _ in range(ROUNDS)]
    ours, theirs = (median(pair[side] for pair in rounds) for side in (0, 1))
    return [
        Figure("A stream event's p99 delay, while 4 MB bodies arrive", "ms", ours, theirs, None),
        Figure("That delay, less nginx's", "ms", ours - theirs, None, 2),
    ]


def events() -> list[Figure]:
    async def cost(is_ours: bool) -> float:
        async with streaming_api() as api:
            with servers.node(api.url) if is_ours else nginx.proxy(api.url, "proxy_buffering off;") as server:
                for _ in range(64):
                    await api.open(server.url, bodies.question(4_096, stream=True))
                before = cpu_us(server)
                for _ in range(1_000):
                    await api.relay_one_event_each()
                return (cpu_us(server) - before) / 64_000

    rounds = [[asyncio.run(cost(is_ours)) for is_ours in (True, False)] for _ in range(ROUNDS)]
    ours, theirs = (median(pair[side] for pair in rounds) for side in (0, 1))
    return [Figure("CPU per stream event: 64 streams", "µs", ours, theirs, 2)]


def memory() -> list[Figure]:
    async def sizes() -> tuple[int, int]:
        async with streaming_api() as api:
            with servers.node(api.url) as server:
                await asyncio.sleep(2)
                idle = resident_kb(server)
                body = bodies.conversation(100_000).replace("{", '{"stream":true,', 1)
                for _ in range(OPEN_STREAMS):
                    await api.open(server.url, body)
                for _ in range(20):
                    await api.relay_one_event_each()
                return idle, resident_kb(server)

    idle, busy = asyncio.run(sizes())
    return [
        Figure("Memory when idle", "MB", idle / 1024, None, 20),
        Figure(
            "Memory per open stream: 5,000, after 100 KB requests",
            "KB",
            (busy - idle) / OPEN_STREAMS,
            None,
            64,
        ),
    ]


MEASURES: dict[str, Callable[[], list[Figure]]] = {
    measure.__name__: measure for measure in (small, tls, latency, large, delay, events, memory)
}
