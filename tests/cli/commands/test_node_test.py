"""`node test`, and the proving that follows `node return` and `rack resume`, against a running `up`."""

import json

import pytest

from support.cli import wait_for

# A node's test waits while a file NODE.wait is there, and fails if NODE.bad is.
SCRIPT = """
while test -e "$1/$RACKWARD_NODE.wait"; do sleep 0.05; done
test ! -e "$1/$RACKWARD_NODE.bad"
"""


@pytest.fixture
def run(cli):
    command = json.dumps(["sh", str(cli.write("test.sh", SCRIPT)), str(cli.home)])
    config = cli.write("rackward.toml", f"[validation]\ncommand = {command}\nspares_every = 0\n")
    with cli.up("--racks", 2, "--config", config):
        yield lambda *words, **how: cli.run(*words, **how).stdout.replace("cluster default: ", "")


def health(run, node):
    return json.loads(run("status", "--json"))["nodes"][node]["health"]


def test_it_prints_each_result_and_exits_with_the_worst(cli, run):
    assert "the test of r001-n01 has passed" in run("node", "test", "r001-n01")
    cli.write("r001-n02.bad", "")
    told = run("node", "test", "r001-n[01-02]", status=1)
    assert "the test of r001-n01 has passed" in told and "the test of r001-n02 has failed" in told
    assert health(run, "r001-n02") == "failed"
    answers = json.loads(run("node", "test", "r001-n[02-03]", "--json", status=2))["nodes"]
    assert [answer["result"] for answer in answers.values()] == ["refused", "passed"]
    record = run("node", "history", "r001-n02")
    assert record.index("Test failed (on request)") < record.index("Fault 1, in rack r001")


def test_a_job_calls_off_the_tests_that_run_and_those_that_are_queued(cli, run):
    for number in range(1, 5):
        cli.write(f"r001-n0{number}.wait", "")
    with cli.started("node", "test", "r001-n[01-04]", "--json") as asking:
        wait_for(lambda: len(json.loads(run("status", "--json"))["tests"]) == 3)
        run("submit", "llm", "--nodes", 32)
        wait_for(lambda: asking.process.poll() is not None)
    assert asking.process.poll() == 2
    assert [each["result"] for each in json.loads(asking.stdout)["nodes"].values()] == ["called_off"] * 4


def test_a_test_goes_on_without_the_command(cli, run):
    waits = [cli.write(f"r001-n0{number}.wait", "") for number in (1, 2)]
    assert run("node", "test", "r001-n01", "--no-wait") == "the test of r001-n01 is queued.\n"
    run("node", "test", "r001-n02", "--timeout", "0.1s", status=3)
    assert "TESTING" in run("status")
    for wait in waits:
        wait.unlink()
    wait_for(lambda: run("node", "history").count("passed") == 2)


def test_a_return_and_the_end_of_maintenance_say_that_nodes_are_proving(cli, run):
    cli.write("r001-n01.wait", "")
    run("node", "fail", "r001-n01")
    assert run("node", "return", "r001-n01").startswith("r001-n01 is proving: ")
    assert run("node", "return", "r001-n01").startswith("r001-n01 is proving already")
    run("node", "report", "r001-n01", "--xid", 79)
    assert run("node", "report", "r001-n01", "--clear").startswith("r001-n01 is proving: ")
    assert run("node", "return", "r001-n01", "--untested") == "r001-n01 is healthy.\n"
    run("rack", "drain", "r001", "--wait")
    assert run("rack", "resume", "r001").startswith("r001 is out of maintenance, and proving: ")


def test_a_cluster_with_no_test_says_what_to_configure(cli):
    with cli.up("--racks", 1):
        assert "[validation]" in cli.run("node", "test", "r001-n01", status=2).stdout
        assert "Nothing was changed" in cli.error("node", "test", "r001-n01,nope")


def test_a_timeout_needs_a_wait(cli):
    assert "leave out --no-wait" in cli.error("node", "test", "n1", "--no-wait", "--timeout", "1m")


def test_a_name_without_its_zeros_gets_the_node_that_was_meant(cli, run):
    for name in ("r001-n2", "r1-n2", "R001-n002"):
        assert "did you mean 'r001-n02'" in cli.error("node", "test", name)


def test_policy_apply_says_that_a_new_command_takes_a_restart(cli, run):
    other = cli.write("other.toml", '[validation]\ncommand = ["true"]\nspares_every = 0\n')
    assert "floors of [validation] takes effect only when Rackward is restarted" in run(
        "policy", "apply", other
    )
    assert "restarted" not in run("policy", "apply", cli.write("shown.toml", run("policy", "show")))


def test_doctor_does_not_call_a_broken_test_ok(cli, run):
    for number in range(1, 19):
        for rack in ("r001", "r002"):
            cli.write(f"{rack}-n{number:02}.bad", "")
    cli.run("node", "test", "r001-n[01-03]", "--no-wait")
    wait_for(lambda: "its test is broken" in run("status"))
    lines = run("doctor", "--config", "rackward.toml", status=1).splitlines()
    assert [line.split()[0] for line in lines if line.split()[1:2] == ["validation"]] == ["failed"]


def test_a_pass_says_so_if_the_node_still_waits_for_its_racks_test(cli):
    config = cli.write("rackward.toml", '[validation]\ncommand = ["true"]\nrack_command = ["/nowhere"]\n')
    with cli.up("--racks", 2, "--config", config):
        cli.run("rack", "drain", "r001", "--wait")
        cli.run("rack", "resume", "r001")
        wait_for(lambda: "proved nothing" in cli.run("status").stdout)
        told = cli.run("node", "test", "r001-n01").stdout
    assert "has passed" in told and "r001-n01 is still proving" in told and "the test of r001 will" in told


def test_a_simulated_fault_names_the_faults_file(cli):
    faults = cli.write("faults.csv", "node,start,end\nr001-n01,0,\n")
    with cli.up("--racks", 1, "--faults", faults):
        wait_for(lambda: "the faults or jobs file asked" in cli.run("node", "history", "r001-n01").stdout)
