"""The cluster and Rackward's settings: the defaults, but for small racks and short timers."""

import re
from contextlib import AbstractContextManager
from pathlib import Path

from support.slurm import EAGER, SlurmLab, slurm_lab

RACKS = ("r01", "r02", "r03")
RACK_SIZE, SLICE, SPARES = 6, 4, 2
NODES = tuple(f"{rack}n{number:02}" for rack in RACKS for number in range(1, RACK_SIZE + 1))

POLL = 0.7
START_TIMEOUT = 15
FAULT_WINDOW = 20
FAIL_OPEN_AFTER = 30
CHECKPOINT_TIME = 2
# Rackward's longest wait on Slurm, and a margin for a busy machine.
DEADLINE = max(START_TIMEOUT, FAULT_WINDOW) + 15

# Before 25.05, the delay after a requeue is the life of a credential. The weight gives `--nice` room.
SLURM_CONF = f"""
{EAGER},requeue_delay=10
AuthInfo=cred_expire=10
PriorityWeightPartition=20000
MinJobAge=3600
"""


def rackward_toml(hold_and_pin: bool) -> str:
    return f"""
mode = "enforce"

[backend]
kind = "slurm"
poll = {POLL}
place = {str(hold_and_pin).lower()}

[policy]
rack_size = {RACK_SIZE}
max_slice = {SLICE}
protect_from = {SLICE}
spares = {SPARES}
start_timeout = {START_TIMEOUT}
fault_window = {FAULT_WINDOW}
fail_open_after = {FAIL_OPEN_AFTER}
checkpoint_time = {CHECKPOINT_TIME}
defrag_after = 2
hold_after = 8
degraded_timeout = 20
move_cooldown = 10
restart_time = 5
watch_for = 15
"""


def cluster(submit_filter: Path | None) -> AbstractContextManager[SlurmLab]:
    """With `submit_filter`, which is a job_submit.lua, the partition is one of hold-and-pin."""

    def install(lab: SlurmLab) -> None:
        text = submit_filter.read_text()
        edits = {"rack_size": RACK_SIZE, "max_slice": SLICE, "hold_and_pin": "{ main = true }"}
        for key, value in edits.items():
            text, found = re.subn(rf"(?m)^    {key} = .*,$", f"    {key} = {value},", text)
            assert found == 1, f"{submit_filter} has no {key} to set"
        text = re.sub(r"fail_open_after = \d+", f"fail_open_after = {FAIL_OPEN_AFTER}", text)
        (lab.root / "etc/slurm/job_submit.lua").write_text(text)

    conf = SLURM_CONF + ("JobSubmitPlugins=lua" if submit_filter else "")
    return slurm_lab(len(RACKS), conf, prepare=install if submit_filter else None, rack_size=RACK_SIZE)
