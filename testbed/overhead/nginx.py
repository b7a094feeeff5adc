"""nginx on a free loopback port: as the instant API, and as the proxy to compare with."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from servers import START_WITHIN_SECONDS, Server, lasting_port

LIMIT_HEADERS = {
    "anthropic-organization-id": "5b1e7c1a-52d0-4c58-9f0e-0d3a6f1c2b44",
    "request-id": "req_011CTq8zVn4YpXw2LmKd7RsB",
    **{
        f"anthropic-ratelimit-{budget}-{figure}": value
        for budget, limit in [
            ("requests", 10**9),
            ("input-tokens", 4 * 10**11),
            ("output-tokens", 10**11),
            ("tokens", 5 * 10**11),
        ]
        for figure, value in [("limit", limit), ("remaining", limit), ("reset", "2026-01-01T00:00:00Z")]
    },
}
# By default nginx puts a large body in a file.
IN_MEMORY = "client_body_buffer_size 8m;"
MESSAGE = {
    "id": "msg_01XFDUDYJgAACzvnptvVoYEL",
    "type": "message",
    "role": "assistant",
    "model": "claude-sonnet-5",
    "content": [{"type": "text", "text": "The ferry leaves at noon. " * 12}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 900, "cache_read_input_tokens": 0, "output_tokens": 80},
}


@contextmanager
def instant_api(streams: str | None = None) -> Iterator[Server]:
    """It passes paths under /stream on to `streams`."""
    passed_on = f"location /stream {{ proxy_pass {streams}; proxy_http_version 1.1; proxy_buffering off; }}"
    headers = "".join(f"add_header {name} {value};" for name, value in LIMIT_HEADERS.items())
    reply = f"default_type application/json; {headers} return 200 '{json.dumps(MESSAGE)}';"
    # `return` alone would answer before the body had arrived. A mirror makes it read the body first.
    with _nginx(
        "",
        IN_MEMORY + "location / { mirror /read; try_files /none @reply; } location = /read { return 204; }"
        f"location @reply {{ {reply} }} {passed_on if streams else ''}",
    ) as server:
        yield server


@contextmanager
def proxy(upstream: str, settings: str = "", certificate: Path | None = None) -> Iterator[Server]:
    with _nginx(
        f"upstream api {{ server {upstream.removeprefix('http://')};"
        "keepalive 64; keepalive_requests 1000000; }",
        "location / { proxy_pass http://api; proxy_http_version 1.1; proxy_set_header Connection '';"
        f"{settings} }}",
        certificate,
    ) as server:
        yield server


@contextmanager
def _nginx(upstreams: str, locations: str, certificate: Path | None = None) -> Iterator[Server]:
    port = lasting_port()
    tls = (
        f"ssl; ssl_protocols TLSv1.3; ssl_certificate {certificate}; ssl_certificate_key {certificate}"
        if certificate
        else ""
    )
    with tempfile.TemporaryDirectory() as folder:
        kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        # With no master, the one process is the worker.
        Path(folder, "nginx.conf").write_text(
            f"""{"user root;" * (os.geteuid() == 0)} daemon off; master_process off; pid nginx.pid;
            events {{ worker_connections 1024; }}
            http {{
                access_log off; keepalive_requests 1000000;
                client_max_body_size 8m;
                {"".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                {upstreams}
                server {{ listen 127.0.0.1:{port} {tls}; {locations} }}
            }}"""
        )
        process = subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
        try:
            _await_port(port)
            yield Server(process, f"{'https' if certificate else 'http'}://127.0.0.1:{port}", None)
        finally:
            process.kill()
            process.wait()


def _await_port(port: int) -> None:
    give_up = time.monotonic() + START_WITHIN_SECONDS
    while time.monotonic() < give_up:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)
    raise RuntimeError("nginx did not start")
