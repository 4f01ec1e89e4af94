import gzip
import json
import os
import pty
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from rackward.events.commit import encode
from support import fork_server
from support.cli import Cli, wait_for
from support.console import Console, console, saved_documents
from support.nats import free_ports
from support.recording import eventful, exported, store, unchecked

TOKEN = "a-token-of-the-sites-own"


@pytest.fixture(scope="module")
def served(tmp_path_factory, nats_binary):
    cli, fleet = Cli(tmp_path_factory.mktemp("console"), nats_binary), eventful()
    fleet.submit("team/it's é?#%41", 1)
    log = exported(cli.home / "log.jsonl", fleet.entries)
    with console(cli, "--log", log, "--allow-host", "Ops.example.org") as one:
        one.settled()
        one.cli = cli
        yield one


@pytest.fixture
def log(cli):
    return exported(cli.home / "log.jsonl", eventful().entries)


def test_no_data_is_served_without_the_token(served):
    wrong = ("", "Bearer", "Bearer é", f"Bearer {served.token[:-1]}", f"Basic {served.token}", served.token)
    for path in ("now", "job/llm", "job/nobody", "changes?after=0", f"now?token={served.token}"):
        assert {served.ask(f"/api/{path}", Authorization=each)[0].status for each in wrong} == {401}
    answer, page = served.ask("/", Authorization="")
    assert answer.status == 200 and b'id="saved"' not in page and served.token.encode() not in page


def test_it_answers_only_to_its_own_names(served):
    for host in ("localhost:1", "127.0.0.1", "[::1]:80", "OPS.example.org:443", "ops.example.org."):
        assert served.ask("/api/now", Host=host)[0].status == 200
    for host in ("", "other.example", "localhost.example", "192.0.2.1", "localhost@other.example", "a:b:c"):
        assert {served.ask(path, Host=host)[0].status for path in ("/", "/api/now")} == {421}


def test_it_only_reads_and_every_answer_has_the_safe_headers(served):
    asked = [(method, "/api/now", 405) for method in ("POST", "PUT", "DELETE", "OPTIONS")]
    asked += [("GET", "/", 200), ("HEAD", "/api/now", 200), ("GET", "/assets/index.html", 404)]
    asked += [("GET", f"/api/{path}", 404) for path in ("job/nobody", "tape/-1", "tape/x", "job/%ff", "")]
    asked += [("GET", f"/api/changes{query}", 400) for query in ("", "?after=-1", "?after=" + "9" * 30)]
    for method, path, status in asked:
        answer, _ = served.ask(path, method)
        policy = answer.headers["Content-Security-Policy"]
        assert answer.status == status, path
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert answer.headers["X-Content-Type-Options"] == "nosniff"
        assert answer.headers["Referrer-Policy"] == "no-referrer"
    assert served.ask("/api/now", "HEAD")[1] == b""


def test_answers_are_packed_for_those_who_take_it(served):
    plain = served.ask("/api/tape/0")[1]
    assert gzip.decompress(served.ask("/api/tape/0", Accept_Encoding="br, gzip;q=0.5")[1]) == plain
    assert served.ask("/api/tape/0", Accept_Encoding="gzip;q=0")[1] == plain


def test_it_serves_the_documents_that_the_report_saves(served):
    served.cli.run("report", "--log", "log.jsonl", "--out", "report.html")
    saved = saved_documents(served.cli.home / "report.html")
    assert {"now", "tape/0", "job/llm", "job/team%2Fit's%20%C3%A9%3F%23%2541", "node/a03"} <= saved.keys()
    # A report's commands name the export without its folder.
    live = json.dumps({path: served.get(path) for path in saved})
    assert json.loads(live.replace(f"--log {served.cli.home}/", "--log ")) == saved


def test_the_token_is_in_a_private_file_and_in_no_output(served):
    with socket.create_connection(("127.0.0.1", served.port)) as raw:
        raw.sendall(f"GET /?token={served.token} HTTP/9 x\r\n\r\n".encode())
        assert b" 400 " in raw.recv(100)
    (file,) = served.cli.home.glob("cache/rackward/console-url*")
    assert file.stat().st_mode & 0o777 == 0o600 and served.url.startswith("http://127.0.0.1:")
    assert served.token not in served.running.stdout and served.running.stderr == ""
    assert os.getpriority(os.PRIO_PROCESS, served.running.process.pid) >= 10


@pytest.mark.parametrize("command", ["console", "up"])
def test_a_terminal_is_shown_the_address(cli, log, command):
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        arguments = ["console", "--log", log] if command == "console" else ["up"]
        process = fork_server.start(arguments, cli.home, cli.env, terminal, terminal)
        try:
            line = next(line for line in screen if b"console" in line).decode()
            assert Console(line.removeprefix("The console is at ")).settled()["seq"]
        finally:
            process.terminate()
            assert process.wait(60) == 0
    assert not list(cli.home.glob("cache/rackward/console-url*"))


def test_the_token_can_be_fixed_or_kept_in_a_file(cli, log):
    urls = []
    for _ in range(2):
        with console(cli, "--log", log, "--url-file", "kept") as one:
            urls.append(one.url)
    (cli.home / "kept").chmod(0o644)
    with console(cli, "--log", log, "--url-file", "kept") as one:
        assert urls[0] == urls[1] and one.token not in urls[0]
    cli.env["RACKWARD_CONSOLE_TOKEN"], (port,) = TOKEN, free_ports(1)
    with cli.started("console", "--log", log, "--listen", f"localhost:{port}") as running:
        running.wait_for_output("RACKWARD_CONSOLE_TOKEN")
        assert Console(f"http://127.0.0.1:{port}/?token={TOKEN}").get("now") and TOKEN not in running.stdout


def test_mistakes_are_refused_before_an_address_is_given(cli, log):
    assert "no `rackward up` is ready" in cli.error("console", status=3)
    assert "missing.jsonl" in cli.error("console", "--log", "missing.jsonl")
    assert "has no events" in cli.error("console", "--log", cli.write("empty.jsonl", ""))
    assert "give HOST:PORT" in cli.error("console", "--log", log, "--listen", "8080")
    assert "give a host name" in cli.error("console", "--log", log, "--allow-host", "https://a/")
    assert "would be overwritten" in cli.error("console", "--log", log, "--url-file", log)
    assert "cannot be written" in cli.error("console", "--log", log, "--url-file", log / "url")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "already in use" in cli.error("console", "--log", log, "--listen", listen)
    cli.env["RACKWARD_CONSOLE_TOKEN"] = "hunter2"
    assert "must have 16" in (said := cli.error("console", "--log", log)) and "hunter2" not in said


@pytest.mark.parametrize("damage", ["cut", "misfit"])
def test_the_sound_part_of_a_damaged_export_is_served(cli, damage):
    entries = eventful().entries
    text = (log := unchecked(cli.home / "log.jsonl", entries)).read_text()
    edited = text.replace('"how":"swap","job":"llm"', '"how":"swap","job":"nobody"')
    log.write_text(text[:-20] if damage == "cut" else edited)
    with console(cli, "--log", log) as one:
        now = one.settled()
        assert "log.jsonl" in now["damage"] and 0 < now["seq"] < len(entries) and one.get("job/llm")


def test_a_page_learns_of_a_fault_and_the_console_outlives_a_restart_and_a_new_log(cli):
    with ExitStack() as later:
        with cli.up("--racks", 2):
            one = later.enter_context(console(cli))
            first = one.settled()
            with ThreadPoolExecutor(1) as page:
                waiting = page.submit(one.get, f"changes?after={first['seq']}")
                cli.run("node", "fail", "r001-n03")
                changes = waiting.result()
            assert not changes["afresh"] and changes["now"]["seq"] > first["seq"]
            wait_for(lambda: one.get("now")["incidents"] == 1)
        wait_for(lambda: one.get("now")["unreachable"])
        with cli.up():
            cli.run("node", "fail", "r002-n03")
            wait_for(lambda: one.get("node/r002-n03")["state"] == one.get("node/r001-n03")["state"])
            assert (one.get("now")["unreachable"], one.get("now")["first_at"]) == ("", first["first_at"])
        (cli.data_dir / "nats").rename(cli.home / "old")
        with cli.up("--racks", 3):
            wait_for(lambda: one.ask("/api/node/r003-n01")[0].status == 200)
            assert one.settled()["incidents"] == 0 and one.get("now")["first_at"] > first["first_at"]
        assert "Traceback" not in one.running.stderr


async def test_a_log_on_a_server_is_served_up_to_a_commit_that_does_not_fit(cli, nats_url, stream):
    entries = eventful().entries
    seq = next(each.seq for each in entries if b'"how":"swap"' in encode(each.commit))
    decided = await store(stream, entries[: seq - 1])
    edited = encode(entries[seq - 1].commit).replace(b'"job":"llm"', b'"job":"nobody"')
    await stream.append_decision(edited, entries[seq - 1].commit.id, decided)
    with console(cli, "--nats", nats_url, "--cluster", stream.cluster) as one:
        wait_for(lambda: one.get("now")["damage"])
        assert one.get("now")["seq"] == seq - 1 and "does not fit" in one.get("now")["damage"]


def consoles_of(up):
    """The processes that `up` has started for its console."""
    children = Path(f"/proc/{up.process.pid}/task/{up.process.pid}/children").read_text().split()
    return [int(pid) for pid in children if b"\0console\0" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def is_free(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's /proc")
def test_the_console_of_up_comes_back_after_a_crash_and_a_kill_of_up_at_the_same_address(cli):
    file = cli.data_dir / "console-url"
    with cli.up() as up:
        one = Console(file.read_text())
        assert file.stat().st_mode & 0o777 == 0o600 and not consoles_of(up)
        first = one.settled()
        (child,) = consoles_of(up)
        assert os.getpriority(os.PRIO_PROCESS, child) >= 10
        assert one.token.encode() not in Path(f"/proc/{child}/cmdline").read_bytes()
        os.kill(child, signal.SIGKILL)
        up.wait_for_output("the console stopped")
        assert one.settled()["first_at"] == first["first_at"]
        up.process.kill()
        wait_for(lambda: is_free(one.port), "the console to end")
    assert str(file) in up.stderr
    written = [up.stdout, up.stderr, *(each.read_text() for each in cli.data_dir.glob("console.log*"))]
    with cli.up():
        assert file.read_text().strip() == one.url and one.settled()["seq"] >= first["seq"]
        written.append(cli.run("export", "-").stdout)
    assert one.token not in "".join(written)
    wait_for(lambda: is_free(one.port), "the console to end")
    with socket.create_server(("127.0.0.1", one.port)), cli.up():
        moved = Console(file.read_text())
        assert moved.token == one.token and moved.port != one.port


def test_a_console_that_cannot_start_does_not_stop_up(cli):
    (cli.data_dir / "console-url").mkdir(parents=True)
    with cli.up() as up:
        assert "There is no console" in up.stderr and cli.run("status").stdout
