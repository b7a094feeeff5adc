"""One run: an emulator, a gateway and a caller of its own, each a separate process."""

import json
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE

import servers

from . import ideal
from .workloads import Workload

PACELINE = "paceline"
# The SDK's retries on each route; None leaves its default.
ROUTES = {PACELINE: None, "direct": None, "direct, 100 retries": 100}
CALLERS = {
    "python": [sys.executable, "-m", "benchmark.caller"],
    "typescript": ["node", "--import", "tsx", "benchmark/caller.ts"],
}
SDK_DIRECTORY = Path(__file__).parents[1]
LONGEST_RUN_SECONDS = 600

Figures = dict[str, float | None]

_starting = threading.Lock()


def measure(workload: Workload, route: str, seed: int) -> Figures:
    with ExitStack() as running:
        # Loading an SDK takes a core for seconds, and many at once would slow the runs under way.
        with _starting:
            flags = f"{workload.emulator_flags} --reply-tokens {workload.reply_tokens} --seed {seed}"
            url = emulator = running.enter_context(servers.emulator(flags))
            if route == PACELINE:
                url = running.enter_context(servers.gateway(emulator, workload.gateway_settings))
            requests = workload.requests(seed)
            job = {"url": url, "retries": ROUTES[route], "workers": workload.workers, "requests": requests}
            process = running.enter_context(_loaded_caller(workload.sdk))
        if workload.start_at_second_of_minute is not None:
            time.sleep((workload.start_at_second_of_minute - time.time()) % 60)
        output, _ = process.communicate(json.dumps(job), timeout=LONGEST_RUN_SECONDS)
        caller, stats = json.loads(output), servers.stats(emulator)

    if route == PACELINE:
        for error, count in Counter(caller["errors"]).items():
            sys.stderr.write(f"{count} calls failed: {error}\n")
    finished = workload.calls - len(caller["errors"])
    # A run that lost calls did less work, so its time says nothing.
    ideal_seconds = workload.ideal_seconds(stats) if finished == workload.calls else None
    return {
        "finished_percent": 100 * finished / workload.calls,
        # No workload injects faults, so every refusal is a 429.
        "refusals_per_100": 100 * sum(stats["refusals"].values()) / workload.calls,
        "time_over_ideal": ideal_seconds and caller["seconds"] / ideal_seconds,
        "debt_percent": 100 * stats["deepest_output_debt"] / ideal.OTPM,
        "cache_writes": stats["cache_writing_calls"],
        "seconds": caller["seconds"],
        "ideal_seconds": ideal_seconds,
    }


@contextmanager
def _loaded_caller(sdk: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(CALLERS[sdk], stdin=PIPE, stdout=PIPE, text=True, cwd=SDK_DIRECTORY) as process:
        try:
            if not process.stdout or process.stdout.readline() != "ready\n":
                raise RuntimeError(f"the {sdk} caller did not start")
            yield process
        finally:
            process.kill()
