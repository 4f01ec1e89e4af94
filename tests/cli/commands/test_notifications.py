"""`[[notify]]` in `up`, `run` and `doctor`."""

import json
import re
import urllib.request

import pytest

from rackward.runtime.config.notify import MAX_ENDPOINTS
from support.cli import wait_for
from support.endpoints import SECRET, Webhook, listening
from support.nats import free_ports

SIX = "r001-n[01-06]"


@pytest.fixture
def hook():
    with listening(Webhook()) as server:
        yield server


def config(cli, url, top="", key="url"):
    return cli.write("rackward.toml", f'{top}\n[[notify]]\n{key} = "{url}"\n')


def test_up_sends_again_after_a_kill_and_shows_its_url_nowhere(cli, hook):
    cli.env["HOOK"], [port] = hook.url, free_ports(1)
    path = config(cli, "HOOK", key="url_env")
    hook.status = 500
    with cli.up("--racks", "8", "--config", path, "--listen", f"127.0.0.1:{port}") as first:
        cli.run("node", "fail", SIX)
        first.wait_for_output("HTTP status 500")

        def metrics():
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
                return page.read().decode()

        wait_for(
            lambda: re.search(r'rackward_notifications_failures_total\{.*endpoint="1".*\} [1-9]', metrics())
        )
        assert re.search(r"rackward_notifications_waiting\{.*\} 1", metrics())
        shown = [metrics(), cli.run("policy", "show").stdout, cli.run("tail", "--no-follow", "--json").stdout]
        first.process.kill()
        first.process.wait(60)
    hook.status = 200
    with cli.up("--config", path) as second:
        second.wait_for_output("sent a notification")
        console = (cli.data_dir / "console-url").read_text().partition("?")[0]
    assert {each["id"] for each in hook.tried} == {hook.taken[0]["id"]}
    assert hook.taken[0]["link"] == f"{console}#/rack/r001" and "token" not in json.dumps(hook.taken)
    assert SECRET not in "".join([*shown, first.stderr, second.stderr])


def test_up_sends_what_is_left_before_it_ends_by_itself(cli, hook):
    faults = cli.write("faults.csv", f"node,start,end\n{SIX},10,100\n")
    jobs = cli.write("jobs.csv", "name,submit,nodes,duration\nllm,0,2,600\n")
    files = ("--jobs", jobs, "--faults", faults, "--config", config(cli, hook.url))
    cli.run("up", "--racks", "8", *files, "--speed", "1e6", "--exit-when-done")
    assert hook.titles == ["Rack r001 has an incident"]


def test_a_spare_copy_of_run_sends_what_a_killed_one_was_sending(cli, hook, nats_url, cluster_name):
    top = f'cluster = "{cluster_name}"\nconsole_url = "https://example.org/rw"\nnats.url = "{nats_url}"'
    path = config(cli, hook.url, f"{top}\nbackend.racks = 8")
    hook.answers.clear()
    with cli.started("run", "--config", path) as first:
        first.wait_for_output("Running ")
        wait_for(lambda: "r008" in cli.run("status", "--config", path).stdout)
        cli.run("node", "fail", SIX, "--config", path)
        wait_for(lambda: hook.tried)
        with cli.started("run", "--config", path) as second:
            second.wait_for_output("Running ")
            first.process.kill()
            wait_for(lambda: len(hook.tried) > 1)
        assert second.process.poll() == 0  # though the endpoint still hangs
    assert len({each["id"] for each in hook.tried}) == 1
    assert hook.tried[0]["link"] == "https://example.org/rw/#/rack/r001"


def test_doctor_sends_a_trial_only_when_asked(cli, hook):
    def check(*flags, status=0):
        done = cli.run("doctor", "--config", config(cli, hook.url), "--json", *flags, status=status)
        assert SECRET not in done.stdout + done.stderr
        return next(each for each in json.loads(done.stdout)["checks"] if each["name"] == "notify 1")

    with cli.up():
        assert "Nothing was sent" in check()["found"] and not hook.tried
        assert "has taken the trial" in check("--notify")["found"] and hook.taken[0]["kind"] == "trial"
        hook.status = 404
        assert "HTTP status 404" in check("--notify", status=1)["found"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (f'[[notify]]\nurl = "nosuch://{SECRET}"', "[[notify]] 1: Apprise does not take its URL"),
        (f'[[notify]]\nurl = "slack://{SECRET}"', "Apprise does not take its URL"),
        (f'[[notify]]\nurl = ["json://{SECRET}"]', "url takes text"),
        ('[[notify]]\nurl = "x"\non = ["job_lots"]', "job_lots"),
        (f'[[notify]]\nurl = "x"\non = ["json://{SECRET}"]', "on takes"),
        ('[[notify]]\nurl = "x"\non = []', "nothing would be sent"),
        ('[[notify]]\nurl_env = "NO_SUCH_HOOK"', "is not set"),
        (f'[[notify]]\nurl_env = "json://{SECRET}"', "name of a variable"),
        (f'[[notify]]\nurl_file = "json://{SECRET}"', "path of a file"),
        ("[[notify]]", "one of url, url_file and url_env"),
        ('[[notify]]\nurl = "x"\nname = "2"\n[[notify]]\nurl = "x"', "the name 2 is taken"),
        ('[[notify]]\nurl = "x"\n' * (MAX_ENDPOINTS + 1), "at most 16"),
        (f'console_url = "http://127.0.0.1:1/?token={SECRET}"', "with no token"),
        (f'console_url = "http://127.0.0.1:1/{"x" * 200}"', "at most 200"),
    ],
)
def test_a_bad_table_is_refused_at_the_start(cli, text, says):
    error = cli.error("up", "--config", cli.write("rackward.toml", text))
    assert says in error and SECRET not in error and not cli.data_dir.exists()
