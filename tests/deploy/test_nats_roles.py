"""Each role of deploy/nats does its work through the real commands, and strangers are turned away."""

import json
import socket
import ssl
from contextlib import suppress

import msgspec
import pytest

from rackward.events.errors import UnreachableError
from rackward.events.subjects import fact_subject
from rackward.node.launch.server import SOURCE as LAUNCH
from rackward.runtime.log.snapshots import Snapshot, load_snapshot, save_snapshot
from rackward.runtime.nats.connection import connect
from rackward.runtime.nats.lease import is_held
from rackward.runtime.nats.stream_reader import PULL_MESSAGES
from support.cli import wait_for
from support.endpoints import Webhook, listening
from support.nats import PATIENCE, eventually, open_stream, read_all
from support.nats_site import NODE, OTHER, installed, script, with_admin

XID = "[100.000000] NVRM: Xid (PCI:0008:01:00): 79, pid=7, name=python, GPU has fallen off the bus.\n"
FACT = "rackward.default.fact.test"
SIZES = [1, pytest.param(3, marks=pytest.mark.full)]


@pytest.fixture(params=SIZES)
def site(request, nats_binary, tmp_path):
    with installed(nats_binary, tmp_path, request.param) as site:
        yield site


@pytest.fixture
def cluster(nats_binary, tmp_path):
    with installed(nats_binary, tmp_path, 3) as site:
        yield site


@pytest.mark.full
def test_each_role_does_its_work_also_with_a_server_lost(cluster, cli):
    first, second, third = cluster.servers
    viewer = ["--config", cluster.config("viewer", third, first, second)]
    operator = ["--config", cluster.config("operator", second, third, first)]
    kernel = cli.write("kern.log", "")
    agent = ["agent", "--config", cluster.config(NODE), "--node", NODE, "--reader", "none"]

    with cli.started("run", "--config", cluster.config("controller")) as run:
        run.wait_for_output("Running ")
        with cli.started("tail", *viewer) as tail, cli.started(*agent, "--kernel-log", kernel):
            assert "placed on r001-n[01-16]" in cli.run("submit", "llm", "--nodes", 16, *operator).stdout
            kernel.write_text(XID)
            tail.wait_for_output(f"llm swaps {NODE}")
            assert "is repaired" in cli.run("node", "fail", OTHER, *operator).stdout
            for command in ("pause", "resume", "doctor"):
                cli.run(command, *operator)
            assert "Violation" not in cluster.log()

            assert "permission" in cli.error("pause", *viewer)
            assert "permission" in cli.error("status", "--config", cluster.config(NODE))

            third.kill()
            wait_for(lambda: "reconnected" in tail.stderr, "the viewer's next server")
            assert "placed" in cli.run("submit", "eval", "--nodes", 1, *operator).stdout
            tail.wait_for_output("eval gets")

        status = json.loads(cli.run("status", "--json", *viewer).stdout)
        assert [status["nodes"][node]["health"] for node in (NODE, OTHER)] == ["failed", "failed"]
        cli.run("export", "log.jsonl", *viewer)
        cli.run("replay", "--log", "log.jsonl", "--verify")


@pytest.mark.full
def test_the_admin_restores_a_viewers_export_and_an_operator_cannot(nats_binary, tmp_path, cli):
    old, new = (tmp_path / name for name in ("old", "new"))
    with (
        installed(nats_binary, old, 1) as site,
        cli.started("run", "--config", site.config("controller")) as run,
    ):
        run.wait_for_output("Running ")
        cli.run("submit", "llm", "--nodes", 16, "--config", site.config("operator"))
        cli.run("export", "log.jsonl", "--config", site.config("viewer"))
    with installed(nats_binary, new, 1, with_admin) as site:
        assert (
            "permission"
            in cli.run("restore", "log.jsonl", "--config", site.config("operator"), status=2).stderr
        )
        cli.run("restore", "log.jsonl", "--config", site.config("admin"))
        assert len(cli.run("hosts", "llm", "--config", site.config("viewer")).stdout.split()) == 16


@pytest.mark.full
def test_a_controller_has_the_rights_to_notify(nats_binary, tmp_path, cli):
    with installed(nats_binary, tmp_path / "site", 1) as site, listening(Webhook()) as hook:
        config = site.config("controller")
        config.write_text(f'{config.read_text()}[backend]\nracks = 8\n[[notify]]\nurl = "{hook.url}"\n')
        with cli.started("run", "--config", config) as run:
            run.wait_for_output("Running ")
            cli.run("submit", "llm", "--nodes", 16, "--config", site.config("operator"))
            cli.run("node", "fail", "r002-n[01-06]", "--config", site.config("operator"))
            run.wait_for_output("sent a notification")
        assert hook.titles == ["Rack r002 has an incident"] and "Violation" not in site.log()


async def test_an_operator_can_report_a_launch_and_closing_tls_prints_nothing(site, caplog):
    async with (
        open_stream(site.options("controller")) as stream,
        open_stream(site.options("operator"), create=False) as operator,
    ):
        await operator.append_fact(fact_subject("default", LAUNCH), b"launched", "a")
        assert [message.data for message in await read_all(stream)] == [b"launched"]
    assert not caplog.records


async def test_readers_get_the_log_the_snapshot_and_the_leases_as_controllers_do(site):
    snapshot = Snapshot(1, "a", 1, b"state")
    async with open_stream(site.options("controller")) as stream:
        link = await stream.jetstream.connection.link(PATIENCE)
        for number in range(PULL_MESSAGES + 1):
            await link.send(FACT, b"%d" % number)
        await eventually(lambda: stream.get(PULL_MESSAGES + 1))
        await stream.append_decision(b"decision", "d", expected=0)
        await save_snapshot(stream, snapshot)
        messages = await read_all(stream)
    for role in ("viewer", "operator"):
        for server in site.servers:
            async with open_stream(site.options(role, server), None, create=False) as reader:
                assert await read_all(reader) == messages  # with their own subjects and stamps
                assert await load_snapshot(reader) == snapshot
                assert await is_held(reader, "backend") is False
    assert "Violation" not in site.log()


async def test_a_reload_admits_new_nodes_and_shuts_out_those_whose_key_is_gone(site):
    async with (
        open_stream(site.options("controller")) as stream,
        open_stream(site.options("viewer"), create=False) as viewer,
        site.link(NODE) as kept,
        site.link(OTHER) as dropped,
    ):
        site.key(OTHER).unlink()
        site.enrol("n1.example")
        with pytest.raises(UnreachableError, match="refused the credentials"):
            await connect_as(site, "n1.example")
        site.reload()

        await eventually(dropped.lost.is_set)
        async with site.link("n1.example") as new:
            await new.ask("rackward.default.fact.agent.n1%2Eexample", b"new", None, PATIENCE)
        await kept.ask(f"rackward.default.fact.agent.{NODE}", b"kept", None, PATIENCE)
        assert [message.data for message in await read_all(stream)] == [b"new", b"kept"]
        assert await read_all(viewer) == await read_all(stream)


async def connect_as(site, who, **changes):
    connection = await connect(msgspec.structs.replace(site.options(who), **changes))
    await connection.close()


async def test_an_unknown_client_is_refused(site):
    for changes in ({"password": "wrong"}, {"user": "other"}, {"user": None, "password": None}):
        with pytest.raises(UnreachableError, match="refused the credentials"):
            await connect_as(site, "viewer", **changes)
    with pytest.raises(UnreachableError, match="refused the credentials"):
        await connect_as(site, "admin")
    with pytest.raises(UnreachableError, match="cannot trust"):
        await connect_as(site, "viewer", tls_ca=None)


def said_after(greeted, line):
    """All that the server says to `line` until it hangs up."""
    greeted.sendall(line + b"\r\nPING\r\n")
    with greeted.makefile("rb") as lines, suppress(ssl.SSLError, ConnectionError):
        return next((line for line in lines if b"PONG" in line), b"")
    return b""


def test_a_client_in_plain_text_is_refused_with_a_password_that_works_over_tls(site):
    hello, answers = b'CONNECT {"user": "viewer", "pass": "p-viewer", "verbose": false}', []
    trusting = ssl.create_default_context(cafile=site.folder / "tls/ca.pem")
    for wrap in (lambda plain: plain, lambda plain: trusting.wrap_socket(plain, server_hostname="nats-1")):
        with socket.create_connection(("127.0.0.1", site.servers[0].port), PATIENCE) as plain:
            assert b'"tls_required":true' in plain.recv(4096)
            with wrap(plain) as greeted:
                answers.append(said_after(greeted, hello))
    assert answers == [b"", b"PONG\r\n"]


@pytest.mark.full
def test_a_route_needs_a_certificate_from_the_servers_ca(cluster, tmp_path):
    port = int(cluster.servers[0].variables["NATS_ROUTE_LISTEN"].strip('"').rpartition(":")[2])
    script("make-certificates", tmp_path / "foreign", "nats-2,127.0.0.1")
    greetings = []
    for folder in (None, "foreign", "tls"):
        context = ssl.create_default_context(cafile=tmp_path / "tls/ca.pem")
        if folder:
            context.load_cert_chain(tmp_path / folder / "nats-2.pem", tmp_path / folder / "nats-2-key.pem")
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as plain:
            try:
                with context.wrap_socket(plain, server_hostname="nats-1") as route:
                    greetings.append(route.recv(4))
            except (ssl.SSLError, ConnectionError):
                greetings.append(b"")
    assert greetings == [b"", b"", b"INFO"]


@pytest.mark.full
async def test_the_admin_once_enabled_can_delete_a_stream(nats_binary, tmp_path):
    with installed(nats_binary, tmp_path, 1, with_admin) as site:
        async with open_stream(site.options("admin")) as stream:
            await stream.jetstream.api(f"STREAM.DELETE.{stream.name}")
            assert await stream.jetstream.info(stream.name) is None


@pytest.mark.full
async def test_the_files_serve_another_cluster_once_its_name_is_put_in(nats_binary, tmp_path):
    with installed(nats_binary, tmp_path, 1, lambda text: text.replace("default", "prod")) as site:
        site.enrol("--cluster", "prod")
        site.reload()
        async with open_stream(site.options("controller"), "prod"), site.link(NODE) as agent:
            await agent.ask(f"rackward.prod.fact.agent.{NODE}", b"fact", None, PATIENCE)
        async with open_stream(site.options("viewer"), None, create=False) as viewer:
            assert [message.data for message in await read_all(viewer)] == [b"fact"]


async def test_renewed_certificates_keep_their_ca_and_take_effect_at_a_reload(site):
    authority = (site.folder / "tls/ca.pem").read_text()
    script("make-certificates", site.folder / "tls", "nats-1,127.0.0.1,localhost")
    url = f"tls://localhost:{site.servers[0].port}"
    with pytest.raises(UnreachableError, match="cannot trust"):
        await connect_as(site, "viewer", url=url)
    site.reload()
    await connect_as(site, "viewer", url=url)
    assert (site.folder / "tls/ca.pem").read_text() == authority
    secrets = [*site.folder.glob("tls/*-key.pem"), *site.folder.glob("keys/*")]
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}


@pytest.mark.parametrize("name", ["", "ca", "a b", "../a", "-a", "a,,b", "1.2.3"])
def test_a_bad_server_name_gets_no_certificate(tmp_path, name):
    assert len(script("make-certificates", tmp_path, name, status=2).splitlines()) <= 2
    assert {path.name for path in tmp_path.glob("*.pem")} <= {"ca.pem", "ca-key.pem"}


def test_a_failed_enrolment_leaves_the_list_of_agents_as_it_was(tmp_path):
    out = tmp_path / "agents.conf"
    enrol = ["enrol-agents.py", "--keys", tmp_path / "keys", "--out", out]
    assert "admits 36 nodes, 36 of them new" in script(*enrol, "r[1-2]-n[01-18]")
    before = out.read_text()
    assert "admits 36 nodes, 0 of them new" in script(*enrol, "r1-n01")
    assert "r[1-" in script(*enrol, "r[1-", status=2)
    (tmp_path / "keys/r1-n01.nk").write_text("")
    assert "r1-n01.nk holds no key" in script(*enrol, status=2)
    assert out.read_text() == before
