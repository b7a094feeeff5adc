"""The manual's links resolve, its commands work, and its settings are sound."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme

import servers

ROOT = Path(__file__).parents[3]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
QUICK = "--first-token-seconds 0.01 --tokens-per-second 10000 --batch-seconds 0.1"

# Every line of a page's `sh` blocks is run, apart from these two kinds.
BUILDS = re.compile(r"(cargo|pip|maturin) |scripts/")
# Only the argument parser sees these, and the `paceline` commands that are quoted within sentences.
ONLY_PARSED = re.compile(r"paceline (demo|probe)|.*example\.com")


def blocks(page, language):
    return [text for kind, text in FENCED.findall((ROOT / page).read_text()) if kind == language]


def prose(path):
    return FENCED.sub("", path.read_text())


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [re.sub(r"\s+#.*| &$", "", line) for line in lines if not BUILDS.match(line)]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def run(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def parses(command):
    """`--help` ends the program once the parser has accepted all that stands before it."""
    arguments = shlex.split(command.split(" -- ")[0])[1:]
    return subprocess.run([servers.binary(), *arguments, "--help"], capture_output=True).returncode == 0


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A reader's home, with the files that the pages speak of, and an emulator in place of the API."""
    for name in list(os.environ):
        if re.match(r"PACELINE_(?!BINARY)|ANTHROPIC_|OTEL_|XDG_|.*_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    (tmp_path / "paceline").symlink_to(Path(servers.binary()).resolve())
    monkeypatch.setenv("PACELINE_BINARY", str(tmp_path / "paceline"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-test")
    monkeypatch.chdir(tmp_path)

    Path("examples").mkdir()
    for name in ["examples/requests", "requests", "nightly", "questions"]:
        shutil.copy(ROOT / "examples/requests.jsonl", f"{name}.jsonl")
    Path("your_program.py").write_text(blocks("docs/start.md", "python")[0])
    Path("team.toml").write_text(blocks("docs/team.md", "toml")[0])
    Path("api-key").write_text("sk-test")
    Path("app.log").write_text('{"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}')
    for name in ["cert.pem", "key.pem"]:
        Path(name).symlink_to("both.pem")
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("both.pem")
    with servers.emulator(QUICK) as emulator:
        monkeypatch.setenv("PACELINE_UPSTREAM", emulator)
        yield


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_pages_commands_succeed_in_order(page, monkeypatch):
    if page == "docs/diagnose.md":
        run("paceline batch requests.jsonl -o earlier.jsonl --tenant chat")
    with ExitStack() as running:
        addresses = {"http://127.0.0.1:8431": os.environ["PACELINE_UPSTREAM"]}
        for command in commands(page):
            for default, actual in addresses.items():
                command = command.replace(default, actual)
            words = shlex.split(command)
            if ONLY_PARSED.match(command):
                assert parses(command), command
            elif words[:2] == ["paceline", "emulate"]:
                # It must start, but calls go to the quick emulator, since this one's limits are slow.
                running.enter_context(servers.server(*words[1:]))
            elif words[:2] == ["paceline", "serve"] and "--check" not in words:
                gateway = running.enter_context(servers.server(*words[1:], "--admin", servers.FREE_PORT))
                addresses["http://127.0.0.1:8429"] = gateway.url
            elif words[0] == "export":
                for name, _ in (word.split("=") for word in words[1:]):
                    monkeypatch.setenv(name, run(f'{command}; printf %s "${name}"'))
            else:
                assert not re.search(r":84(29|30|31)\b", command), f"nothing was started for {command}"
                run(command.replace("curl ", "curl --fail "))


def test_commands_within_sentences_are_accepted_by_the_parser():
    quoted = {found for page in PAGES for found in re.findall(r"`(paceline [^`]+)`", prose(ROOT / page))}
    assert quoted
    assert [command for command in quoted if not parses(command)] == []
    assert not parses("paceline usage --by colour")
    assert not parses("paceline demo --no-such-flag")


@pytest.mark.usefixtures("folder")
def test_every_block_of_settings_is_sound():
    settings = [text for page in PAGES for text in blocks(page, "toml") if "[dependencies]" not in text]
    assert settings
    for text in settings:
        Path("settings.toml").write_text(text)
        run("PACELINE_ADMIN_TOKEN=a-long-random-secret paceline serve --check --config settings.toml")


def test_every_relative_link_resolves():
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.md"]
    paths = [ROOT / name for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()]
    broken = []
    for path in filter(Path.exists, paths):
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(path)):
            name, _, anchor = link.partition("#")
            target = path.parent / name if name else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.relative_to(ROOT)}: {link}")
    assert paths
    assert broken == []
