"""A gateway that holds the key, over TLS, with the official SDK."""

import json
import os
import signal
import ssl
import statistics
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import pytest
import trustme
from conftest import CALL
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import servers

REAL_KEY = "sk-ant-api03-the-organizations-own-key"
PROMPT = "Name the rivers of Lemuria. " * 40
LARGE = {**CALL, "messages": [{"role": "user", "content": PROMPT}]}
BUDGET_USD = 0.15
IN_FLIGHT = 4


def paceline(*arguments, **variables):
    environment = {**os.environ, **variables}
    return json.loads(subprocess.check_output([servers.binary(), *arguments, "--json"], env=environment))


class Site:
    """An emulator, three teams, and the files that their gateways share."""

    def __init__(self, folder, running):
        self.folder, self.running = folder, running
        self.emulator = running.enter_context(servers.emulator("--first-token-seconds 0.1 --reply-tokens 20"))
        self.tokens = {team: paceline("token") for team in ["chat", "search", "runaway"]}
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(folder / "ca.pem")
        self.write_settings()

    def write_settings(self, weight=1):
        certificate = self.authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(self.folder / "tls.pem")
        tables = [
            f"[tenants.{team}]\nweight = {weight}\ntoken_sha256 = ['{made['token_sha256']}']\n"
            for team, made in self.tokens.items()
        ]
        limits = f"daily_budget_usd = {BUDGET_USD}\nmax_in_flight = {IN_FLIGHT}\n"
        (self.folder / "team.toml").write_text("api_key_env = 'REAL_KEY'\n" + "".join(tables) + limits)

    def start(self, name, *flags, **variables):
        pem, config = self.folder / "tls.pem", self.folder / "team.toml"
        flags = [*flags, "--tls-cert", pem, "--tls-key", pem, "--admin", servers.FREE_PORT]
        flags += ["--upstream", self.emulator, "--state-dir", self.folder / name, "--config", config]
        variables = {"REAL_KEY": REAL_KEY, **variables}
        return self.running.enter_context(servers.server("serve", *map(str, flags), variables=variables))

    def client(self, node, team, http2=False):
        trust = ssl.create_default_context(cafile=self.folder / "ca.pem")
        http = anthropic.DefaultHttpxClient(verify=trust, http2=http2)
        client = anthropic.Anthropic(base_url=node.url, api_key=self.tokens[team]["token"], http_client=http)
        return self.running.enter_context(client)

    def usage(self, nodes):
        flags = [word for node in nodes for word in ["--admin", node.admin]]
        return paceline("usage", *flags, SSL_CERT_FILE=str(self.folder / "ca.pem"))

    def assert_no_secret_in(self, *texts):
        stored = [path.read_bytes() for path in self.folder.rglob("*") if path.is_file()]
        for secret in [REAL_KEY, "Lemuria", *(made["token"] for made in self.tokens.values())]:
            assert not any(secret.encode() in text for text in [*stored, *texts])


@pytest.fixture
def site(tmp_path):
    with ExitStack() as running:
        yield Site(tmp_path, running)


def waits_ms(clients, calls=20):
    replies = [
        clients[call % len(clients)].messages.with_raw_response.create(**CALL) for call in range(calls)
    ]
    return [int(reply.headers["paceline-queue-ms"]) for reply in replies]


def run_away(client, most=1_000):
    """Gives the calls that finished, and the error that ended them."""
    for finished in range(most):
        try:
            client.messages.create(**LARGE)
        except anthropic.APIError as error:
            return finished, error
    return most, None


def cost_of_a_call(site, node):
    site.client(node, "search").messages.create(**LARGE)
    time.sleep(0.2)
    return next(row["cost_usd"] for row in site.usage([node])["rows"] if row["tenant"] == "search")


@pytest.mark.parametrize("count", [1, 3])
def test_a_runaway_team_is_stopped_at_its_budget_and_delays_nobody(site, count):
    flags = []
    if count > 1:
        redis = servers.Redis()
        redis.start()
        site.running.callback(redis.kill)
        flags = ["--redis", redis.url]
    nodes = [site.start(f"node-{index}", *flags) for index in range(count)]
    each_usd = cost_of_a_call(site, nodes[0])
    others = [site.client(node, team, http2=team == "chat") for node in nodes for team in ["chat", "search"]]
    runaways = [site.client(node, "runaway") for node in nodes] * (24 // count)
    before = waits_ms(others)
    with ThreadPoolExecutor(len(runaways)) as pool:
        endings = pool.map(run_away, runaways)
        during = waits_ms(others)
        finished, errors = zip(*endings, strict=True)

    p95_before, p95_during = (
        statistics.quantiles(waits, n=20, method="inclusive")[-1] for waits in [before, during]
    )
    assert p95_during <= p95_before + 250
    assert BUDGET_USD <= sum(finished) * each_usd <= BUDGET_USD + IN_FLIGHT * each_usd
    for error in errors:
        assert isinstance(error, anthropic.RateLimitError)
        assert "daily_budget_usd of $0.15 is spent until" in error.message
    time.sleep(0.3)
    usage, counted = site.usage(nodes), servers.stats(site.emulator)
    assert [usage[name] for name in ["calls", "input_tokens", "output_tokens", "over_budget"]] == [
        counted["finished"],
        counted["input_tokens"],
        counted["output_tokens"],
        len(runaways),
    ]
    if count > 1:
        # A node with no state of its own hears from the others what has been spent.
        assert run_away(site.client(site.start("newcomer", *flags), "runaway"))[0] == 0
    site.assert_no_secret_in(*(node.log.read_bytes() for node in nodes))


def test_a_budget_holds_through_kills(site):
    node = site.start("node")
    each_usd = cost_of_a_call(site, node)
    for seconds in [0.5, 0.8, None]:
        clients = [site.client(node, "runaway").with_options(max_retries=0)] * 12
        with ThreadPoolExecutor(len(clients)) as pool:
            endings = pool.map(run_away, clients)
            if seconds:
                time.sleep(seconds)
                node.process.kill()
                node.process.wait()
                node = site.start("node")
    assert all(isinstance(error, anthropic.RateLimitError) for _, error in endings)
    paid_usd = (servers.stats(site.emulator)["accepted"] - 1) * each_usd
    assert 0.8 * BUDGET_USD <= paid_usd <= BUDGET_USD + IN_FLIGHT * each_usd


def test_a_hundred_reloads_lose_no_stream_and_renew_the_certificate(site):
    node, is_done = site.start("node"), threading.Event()

    def stream(client):
        streams = 0
        while not is_done.is_set():
            with client.with_options(max_retries=0).messages.stream(**CALL) as events:
                assert events.get_final_message().stop_reason == "end_turn"
            streams += 1
        return streams

    def reload():
        reloads = node.log.read_text().count("reloaded the settings")
        node.process.send_signal(signal.SIGHUP)
        give_up = time.monotonic() + 20
        while node.log.read_text().count("reloaded the settings") == reloads:
            assert time.monotonic() < give_up, node.log.read_text()
            time.sleep(0.01)

    with ThreadPoolExecutor(8) as pool:
        streams = pool.map(stream, [site.client(node, "chat", http2=bool(index % 2)) for index in range(8)])
        try:
            for weight in range(1, 101):
                site.write_settings(weight)
                reload()
        finally:
            is_done.set()
    assert sum(streams) == servers.stats(site.emulator)["accepted"] >= 8

    site.authority = trustme.CA()
    site.authority.cert_pem.write_to_path(site.folder / "ca.pem")
    site.write_settings()
    reload()
    reply = site.client(node, "chat", http2=True).messages.with_raw_response.create(**CALL)
    assert reply.http_response.http_version == "HTTP/2"


def test_the_official_protobuf_package_decodes_the_spans(site):
    exports = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            exports.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    collector = HTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    site.running.callback(collector.shutdown)
    node = site.start("node", OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{collector.server_port}")
    trace, parent = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    client = site.client(node, "chat")
    reply = client.messages.create(**LARGE, extra_headers={"traceparent": f"00-{trace}-{parent}-01"})
    client.messages.create(**LARGE, extra_headers={"traceparent": f"00-{trace}-{parent}-00"})
    node.process.terminate()
    node.process.wait()

    assert {path for path, _ in exports} == {"/v1/traces"}
    decoded = [ExportTraceServiceRequest.FromString(body).resource_spans[0] for _, body in exports]
    queue, attempt, call = (span for export in decoded for span in export.scope_spans[0].spans)
    assert [queue.name, attempt.name, call.name] == ["queue", "attempt", "chat claude-sonnet-5"]
    assert (call.trace_id.hex(), call.parent_span_id.hex()) == (trace, parent)
    assert queue.parent_span_id == attempt.parent_span_id == call.span_id
    assert queue.end_time_unix_nano == attempt.start_time_unix_nano < attempt.end_time_unix_nano
    attributes = {pair.key: pair.value.string_value or pair.value.int_value for pair in call.attributes}
    expected = {
        "gen_ai.provider.name": "anthropic",
        "gen_ai.usage.input_tokens": reply.usage.input_tokens,
        "gen_ai.usage.output_tokens": reply.usage.output_tokens,
        "paceline.tenant": "chat",
    }
    assert attributes.items() >= expected.items()
    site.assert_no_secret_in(*(body for _, body in exports))
