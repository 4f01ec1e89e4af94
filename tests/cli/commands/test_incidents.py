import json

from support.recording import Recording, exported


def test_a_jobs_name_gives_all_of_its_incidents_and_no_other(cli):
    fleet = Recording("a b")
    fleet.running("llm", 16, "a")
    fleet.running("other", 16, "b")
    for node in ("a01", "b01", "a02"):
        fleet.fail(node)
        fleet.wait(3600)
    log = exported(cli.home / "log.jsonl", fleet.entries)

    found = json.loads(cli.run("incidents", "llm", "--json", "--log", log).stdout)["incidents"]

    assert [each["nodes"] for each in found] == [["a01"], ["a02"]]
    assert "a02 failed" in cli.run("incidents", "llm", "--markdown", "--log", log).stdout.splitlines()[0]


def test_gpu_hours_go_by_the_policy_unless_the_flag_says_otherwise(cli, tmp_path):
    fleet = Recording("a", gpus_per_node=8)
    fleet.fail("a01")
    fleet.wait(3600)
    fleet.bring_back("a01")
    log = exported(tmp_path / "log.jsonl", fleet.entries)

    def down(*flags):
        return json.loads(cli.run("incidents", "--log", log, "--json", *flags).stdout)["totals"][
            "down_gpu_hours"
        ]

    assert (down(), down("--gpus-per-node", 2)) == (8, 2)
