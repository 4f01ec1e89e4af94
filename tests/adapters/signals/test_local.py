import os

import pytest

from rackward.adapters.signals import local, node_check
from rackward.adapters.signals.findings import Finding, Reading, verdict_of
from rackward.adapters.signals.rules import load_rules

RULES = load_rules()
XML = (
    '<nvidia_smi_log><gpu id="0"><gpu_recovery_action>None</gpu_recovery_action>'
    "<fabric><state>{}</state></fabric></gpu></nvidia_smi_log>"
)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a script in nvidia-smi's place, and an NVML that crashes in the package's."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    (tmp_path / "pynvml.py").write_text("import os; os._exit(9)")

    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


async def test_nvidia_smi_is_asked_when_nvml_crashes(install):
    install(f"echo '{XML.format('N/A')}'")
    assert "crashed" in (await local.read_machine(RULES, timeout=60, reader="nvml")).unknown
    assert verdict_of(await local.read_machine(RULES, timeout=60)) == "healthy"


async def test_a_hang_is_unknown_and_the_next_reading_works(install):
    install("sleep 600")
    hung = await local.read_machine(RULES, Reading(counters={"gpus": 2}), timeout=0.2, reader="nvidia-smi")
    assert hung.hung and "no answer" in hung.unknown
    install(f"echo '{XML.format('N/A')}'")
    reading = await local.read_machine(RULES, hung, timeout=60, reader="nvidia-smi")
    assert [finding.rule for finding in reading.findings] == ["gpu-missing"]


async def test_no_child_starts_beside_one_that_cannot_be_killed(install, monkeypatch):
    install("exec sleep 600")
    monkeypatch.setattr(os, "killpg", lambda *_: None)
    first = await local.read_machine(RULES, timeout=0.1, reader="nvidia-smi")
    [child] = local._children
    try:
        second = await local.read_machine(RULES, timeout=0.1)
        assert "no answer" in first.unknown and f"process {child.pid}" in second.unknown
    finally:
        child.kill()
        child.wait()


async def test_endless_output_is_stopped(install):
    install("exec yes")
    assert "larger than" in (await local.read_machine(RULES, timeout=60, reader="nvidia-smi")).unknown


@pytest.mark.parametrize(("uptime", "verdict"), [(299, "healthy"), (301, "failed")])
async def test_a_fabric_that_is_not_up_fails_a_check_only_well_after_the_boot(
    install, monkeypatch, uptime, verdict
):
    install(f"echo '{XML.format('In Progress')}'")
    monkeypatch.setattr(node_check, "boot", lambda: ("id", uptime))
    monkeypatch.setattr(node_check, "read_boot_log", lambda *_: Reading())
    assert verdict_of(await node_check.check_machine(RULES, timeout=60, reader="nvidia-smi")) == verdict


@pytest.mark.parametrize(("uptime", "verdict"), [(299, "healthy"), (301, "failed")])
async def test_the_check_of_a_machine_reads_its_ports_and_its_imex_too(
    install, monkeypatch, tmp_path, uptime, verdict
):
    async def imex(rules, timeout):
        return Reading([Finding("imex-note", None)])

    install(f"echo '{XML.format('Completed')}'")
    monkeypatch.setattr(node_check, "boot", lambda: ("id", uptime))
    monkeypatch.setattr(node_check, "read_boot_log", lambda *_: Reading())
    monkeypatch.setattr(node_check, "read_live_imex", imex)
    (port := tmp_path / "class/mlx5_0/ports/1").mkdir(parents=True)
    (port / "state").write_text("1: DOWN")
    expected = node_check.Expected(nics=1)
    found = await node_check.check_machine(
        RULES, expected, tmp_path / "class", timeout=60, reader="nvidia-smi"
    )
    assert {"imex-note", "port-down"} <= {finding.rule for finding in found.findings}
    assert (verdict_of(found), found.gpus) == (verdict, 1)
