import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.burn_in import NO_ENGINE, diag_json, nccl, nvbandwidth
from support.cli import COMMAND
from support.shared import shared_data
from support.slurm import slurm_lab

FELL = "[9.0] NVRM: Xid (PCI:0009:01:00): 79, pid=1, name=train, GPU has fallen off the bus.\n"
REMAP = "[8.0] NVRM: Xid (PCI:0009:01:00): 63, pid=1, name=train, Row Remapper: New row\n"
CHECKOUT = Path(__file__).resolve().parents[3]


def saved(cli, text, name="capture", encoding="utf-8"):
    (cli.home / name).write_text(text, encoding=encoding)
    return cli.home / name


def check(cli, *arguments, status=0):
    return json.loads(cli.run("health", "check", "--json", *arguments, status=status).stdout)


@pytest.mark.parametrize(
    ("name", "verdict", "status"),
    [
        *((f"nvidia-smi/real-{gpu}.xml", "healthy", 0) for gpu in ("a100", "b200", "gb200", "gb300", "h100")),
        ("nvidia-smi/mock-gb200-healthy.xml", "healthy", 0),
        *(
            (f"nvidia-smi/mock-gb200-{how}.xml", "failed", 1)
            for how in ("ecc-injected", "fabric-degraded", "lost")
        ),
        ("dcgm/gb200.txt", "healthy", 0),
        ("dcgm/h100.txt", "unknown", 2),
    ],
)
def test_captures_get_their_verdicts(cli, name, verdict, status):
    assert check(cli, shared_data(name), status=status)["verdict"] == verdict


def test_real_kernel_logs_have_the_xids_expected(cli):
    for name, codes in json.loads(shared_data("xid/expected.json").read_text()).items():
        answer = check(cli, shared_data(f"xid/{name}"), status=0 if 13 in codes else 1)
        assert [finding["xid"] for finding in answer["findings"] if finding["xid"]] == codes
        assert answer["verdict"] == ("healthy" if 13 in codes else "failed")


def test_the_report_puts_the_worst_first_and_says_what_to_do(cli):
    done = cli.run("health", "check", saved(cli, REMAP + FELL * 2, encoding="utf-8-sig"), status=1)
    assert done.stdout.splitlines() == [
        "failed",
        "  failed    Xid 79: the GPU fell off the bus on 0009:01:00. Reboot the node. (2 times)",
        "  draining  Xid 63: a memory row waits to be remapped on 0009:01:00. Reset the GPU once it is idle.",
    ]


def test_a_log_in_utf_16_is_never_healthy_and_the_report_asks_for_utf_8(cli):
    answer = check(cli, saved(cli, FELL, encoding="utf-16"), status=2)
    assert answer["verdict"] == "unknown" and "UTF-8" in json.dumps(answer)


def test_the_report_counts_every_line_of_a_flood_and_quotes_each_unknown_error(cli):
    flood = "[1.0] NVRM: Xid (PCI:0009:01:00): 45, pid=7, name=a, Ch 1\n" * 11_760
    log = saved(cli, flood + "[2.0] NVRM: a lock timed out\n[3.0] NVRM: a queue is corrupt\n")
    verdict, cleaned, lock, queue = cli.run("health", "check", log).stdout.splitlines()
    assert verdict == "healthy" and cleaned.endswith("(11,760 times)")
    assert "(NVRM: a lock timed out)" in lock and "(NVRM: a queue is corrupt)" in queue


def test_the_lines_around_the_xids_of_real_logs_are_no_fault(cli):
    for name in ("xid-13-43-oom.log", "xid-48-63-94.log"):
        lines = shared_data(f"xid/{name}").read_text().splitlines(keepends=True)
        log = saved(cli, "".join(line for line in lines if "Xid" not in line))
        assert check(cli, log)["verdict"] == "healthy"


def test_an_unreadable_file_spoils_a_clean_verdict_and_does_not_excuse_a_fault(cli):
    cut = saved(cli, "<nvidia_smi_log><gpu>", "cut")
    assert check(cli, cut, saved(cli, "[0.1] Linux\n"), status=2)["verdict"] == "unknown"
    assert check(cli, cut, saved(cli, FELL), status=1)["verdict"] == "failed"
    assert check(cli, cut, "--drain")["verdict"] == "unknown"


def test_a_page_with_only_the_xid_gauge_gets_no_verdict_and_names_the_series_to_add(cli):
    done = cli.run("health", "check", saved(cli, 'DCGM_FI_DEV_XID_ERRORS{gpu="0"} 45\n'), status=2)
    assert "DCGM_EXP_XID_ERRORS_COUNT" in done.stderr


def test_the_sites_rules_and_gpu_count_apply(cli):
    rules = saved(cli, 'xid-79.severity = "watch"', "rules.toml")
    assert check(cli, saved(cli, FELL), "--rules", rules)["verdict"] == "suspect"
    metrics = saved(cli, 'DCGM_FI_DEV_ROW_REMAP_FAILURE{gpu="0"} 0\n')
    assert check(cli, metrics, "--gpus", 1)["verdict"] == "healthy"
    assert "1 of 4" in check(cli, metrics, "--gpus", 4, status=1)["findings"][0]["what"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("absent", "does not exist"),
        ("capture --since 1h", "for this machine"),
        ("capture --timeout soon", "--timeout"),
        ("capture --drain --node ALL", "one node"),
        ("capture --drain --node n[1-9]", "one node"),
    ],
)
def test_bad_input_is_refused(cli, flags, said):
    saved(cli, "[0.1] Linux\n")
    assert said in cli.error("health", "check", *flags.split())


@pytest.mark.full
def test_it_drains_a_real_slurm_node_as_an_epilog_and_keeps_a_persons_reason(cli):
    def prepare(lab):
        script = cli.home / "epilog"
        command = f"{COMMAND} health check --drain {cli.home}/capture"
        script.write_text(f"#!/bin/sh\nexport PATH=/usr/bin\nexec {command}\n")
        script.chmod(0o755)

    def drain(node, text, status=1):
        flags = (saved(cli, text), "--drain", "--node", node)
        return cli.run(
            "health", "check", *flags, status=status, PATH=lab.path(), SLURM_LAB_DIR=str(lab.folder)
        )

    share = [cli.home, CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)]
    with slurm_lab(1, f"Epilog={cli.home}/epilog", (), share, prepare) as lab:
        first, second, third = lab.hostnames(lab.run("sinfo", "-h", "-o", "%N").strip())[:3]
        drain(first, "[0.1] Linux\n", status=0)
        assert "DRAIN" not in lab.node(first)["state"]
        for text, reason in (
            (REMAP, "draining: Xid 63"),
            (FELL, "failed: Xid 79"),
            (REMAP, "failed: Xid 79"),
        ):
            drain(first, text)
            assert lab.node(first)["reason"].startswith(f"gpu-health {reason}")

        lab.run("scontrol", "update", f"NodeName={second}", "State=DRAIN", "Reason=new fan")
        assert "already drained" in drain(second, FELL).stderr and lab.node(second)["reason"] == "new fan"
        assert "was not drained" in drain("absent", FELL, status=3).stderr

        lab.run("scancel", lab.sbatch(on=[third]))
        lab.wait(lambda: {"IDLE", "DRAIN"} == set(lab.node(third)["state"]), "the epilog to drain the node")
        assert lab.node(third)["reason"].startswith("gpu-health failed: Xid 79")


_CAPTURES = {
    "burn-in/dcgm-1.7-per-gpu-fail.json": ("failed", "failed"),
    "burn-in/dcgm-4.5-gb10-level2.json": ("healthy", "healthy"),
    "burn-in/dcgm-old-level1-fail.json": ("healthy", "healthy"),
    "burn-in/dcgm-old-level1-pass.json": ("healthy", "healthy"),
    "burn-in/nccl-a100-1node.txt": ("healthy", "healthy"),
    "burn-in/nccl-a100-slow-sockets.txt": ("suspect", "failed"),
    "burn-in/nccl-h100-2node-efa.txt": ("healthy", "healthy"),
    "burn-in/nccl-wrong-values.txt": ("failed", "failed"),
    "burn-in/nvbandwidth-gb200-2node.txt": ("healthy", "healthy"),
    "infiniband/ibstat-a100-healthy.txt": ("healthy", "healthy"),
    "infiniband/ibstat-h100-roce-polling.txt": ("healthy", "failed"),
    "infiniband/ibstat-h100-unused-ports-down.txt": ("healthy", "healthy"),
    "infiniband/mlx5-messages.log": ("draining", "draining"),
    "infiniband/sys-class-infiniband-h100.tar.gz": ("healthy", "healthy"),
}


@pytest.mark.parametrize("name", _CAPTURES)
def test_captures_of_tests_and_ports_get_their_verdicts_without_and_with_a_least_figure(cli, name):
    path = shared_data(name)
    source = [path]
    if path.suffix == ".gz":
        subprocess.run(["tar", "xf", path, "-C", cli.home], check=True)
        source = ["--sysfs", next(cli.home.glob("sys-class-*")), saved(cli, "[0.1] Linux\n")]
    least = ["--nics", "8"] if "ibstat" in name or "sys-class" in name else ["--min-bandwidth", "200"]
    for verdict, options in zip(_CAPTURES[name], ([], least), strict=True):
        status = int(verdict in ("failed", "draining"))
        assert check(cli, *source, *options, status=status)["verdict"] == verdict


def test_no_capture_of_a_test_or_a_port_is_left_out():
    found = [path for folder in ("burn-in", "infiniband") for path in shared_data(folder).iterdir()]
    assert {f"{path.parent.name}/{path.name}" for path in found} == set(_CAPTURES)


def test_the_healthy_captures_are_healthy_in_one_file_and_hide_no_fault_in_it(cli):
    names = [name for name, verdicts in _CAPTURES.items() if "burn" in name and verdicts[1] == "healthy"]
    names += ["nvidia-smi/real-gb200.xml", "dcgm/gb200.txt", "infiniband/ibstat-a100-healthy.txt"]
    texts = [shared_data(name).read_text() + "\n" for name in names]
    least = ("--nics", "8", "--min-bandwidth", "200")
    answer = check(cli, saved(cli, "".join(texts)), *least)
    assert (answer["verdict"], answer["gpus"], answer["nics"]) == ("healthy", 4, 8)
    for fault, rule in ((FELL, "xid-79"), (nccl(wrong=1), "test-failed"), ("UNAVAILABLE\n", "imex-down")):
        answer = check(cli, saved(cli, "".join([*texts[:3], fault, *texts[3:]])), *least, status=1)
        assert [each["rule"] for each in answer["findings"] if each["severity"]] == [rule]


def test_a_test_that_is_slow_fails_and_one_that_tested_nothing_gives_no_verdict(cli):
    done = cli.run("health", "check", saved(cli, nccl(90)), "--min-bandwidth", "400", status=1)
    assert "nccl-tests: peak bus bandwidth 90 GB/s, below the floor of 400" in done.stdout
    for text in (diag_json(memory=("Skip", "Skip")), diag_json()[:300], NO_ENGINE):
        assert check(cli, saved(cli, text), status=2)["verdict"] == "unknown"


def test_a_folder_of_ports_is_judged_alone_on_a_machine_with_no_gpu_and_beside_files(cli):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine's GPUs would be judged too")
    for number, state in enumerate(("4: ACTIVE", "1: DOWN")):
        port = cli.home / f"class/mlx5_{number}/ports/1"
        port.mkdir(parents=True)
        (port / "state").write_text(state)
        (port / "link_layer").write_text("InfiniBand")
    for files in ([], [saved(cli, diag_json())]):
        ports = (*files, "--sysfs", cli.home / "class")
        assert check(cli, *ports, "--nics", "1")["verdict"] == "healthy"
        assert check(cli, *ports, "--nics", "2", status=1)["verdict"] == "failed"
    assert "has no ports" in check(cli, "--sysfs", cli.home / "typo", status=2)["unknown"]


def test_a_least_figure_that_nothing_is_held_against_is_pointed_out(cli):
    log = saved(cli, "[0.1] Linux\n")
    assert "--nics needs" in check(cli, log, "--nics", "4", status=2)["unknown"]
    assert "no file has a bandwidth" in cli.run("health", "check", log, "--min-bandwidth", "9").stdout
    assert "name a file" in cli.run("health", "check", "--min-bandwidth", "9", status=2).stderr
    assert "GB/s" in cli.run("health", "check", log, "--min-bandwidth", "nan", status=2).stderr


def test_odd_results_of_a_test_are_noted(cli):
    collapsed = nccl(bus=0.02).replace("0.01", "480.00")
    gap = nvbandwidth().replace("801.00", "N/A", 1)

    for text, said in ((collapsed, "largest messages get 0.02"), (gap, "no figure for GPUs 1 and 0")):
        [finding] = check(cli, saved(cli, text))["findings"]
        assert said in finding["what"] and finding["severity"] is None


def test_the_advice_fits_what_is_lacking(cli):
    log = saved(cli, "[0.1] Linux\n")

    assert "leave out --nics" in cli.run("health", "check", log, "--nics", "4", status=2).stderr
    assert "Give --sysfs" in cli.run("health", "check", log, "--sysfs", cli.home / "typo", status=2).stderr
