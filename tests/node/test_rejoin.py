"""What a training loop says through `rejoin`, on a real FIFO."""

import json
import os
import subprocess
import sys

import pytest


@pytest.fixture
def said(tmp_path):
    os.mkfifo(tmp_path / "progress")
    fifo = os.open(tmp_path / "progress", os.O_RDWR | os.O_NONBLOCK)

    def run(code, control=str(tmp_path), status=0):
        env = {"RACKWARD_CONTROL": control} if control else {}
        program = f"import os, sys, time\nfrom rackward.node.rejoin import *\n{code}"
        ended = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
        assert (ended.returncode, ended.stdout, ended.stderr) == (status, "", "")
        try:
            return [line.split() for line in os.read(fifo, 1 << 20).decode().splitlines()]
        except BlockingIOError:
            return []

    yield run
    os.close(fifo)


def test_a_step_carries_the_time_of_its_blocks(said):
    lines = said(
        "time.perf_counter = iter([0, 0.25, 7, 7.5]).__next__\n"
        "with computing(): pass\nwith computing(), computing(): pass\n"
        "progress(1); progress(2); checkpointed(2)"
    )
    pid = lines[0][2]
    assert lines == [
        ["step", "1", pid, "750000"],
        ["step", "2", pid, "0"],
        ["checkpointed", "2"],
        ["exiting"],
    ]


def test_fast_steps_are_thinned_out_but_the_last_is_said(said):
    lines = said("time.monotonic = lambda: 9.0\nfor n in range(10_000): progress(n)")
    assert len(lines) < 30 and lines[-2][:2] == ["step", "9999"]


def test_the_lines_of_several_processes_stay_whole(said):
    lines = said("a, b = os.fork(), os.fork()\nfor n in range(10): progress(n)\nb and os.waitpid(b, 0)")
    lines = [line for line in lines if line != ["exiting"]]
    by_process = {pid: [int(line[1]) for line in lines if line[2] == pid] for _, _, pid, _ in lines}
    assert list(by_process.values()) == [list(range(10))] * 4


@pytest.mark.parametrize(("node", "status"), [("b", 0), ("standby", 1)])
def test_joining_is_said_before_any_wait(said, tmp_path, node, status):
    state = {"generation": 3, "hosts": ["a", "b"], "slice": 2, "master_addr": "a", "master_port": 1}
    (tmp_path / "state").write_text(json.dumps(state))
    code = f"sys.excepthook = lambda *_: None; os.environ['RACKWARD_NODE'] = {node!r}\n"
    code += "assert join(timeout=0) == Generation(3, 1, ('a', 'b'), 'a', 1, slice=2)"
    assert said(code, status=status) == [["joined"]]


@pytest.mark.parametrize("call", ["current", "join", "checkpoint_requested", "confirm_checkpoint"])
@pytest.mark.parametrize(("then", "outcome"), [(2**62, "allowed"), (0, "PermissionError")])
def test_past_the_lease_a_call_waits_for_the_supervisors_word(tmp_path, call, then, outcome):
    state = {"generation": 3, "hosts": ["a"], "master_addr": "a", "master_port": 1, "save": True}
    (tmp_path / "state").write_text(json.dumps(state))
    (tmp_path / "until").write_text("1\n")
    (tmp_path / "in").touch()
    code = f"""
import pathlib, time
from rackward.node import rejoin
try:
    rejoin.join(timeout=0)
except TimeoutError:
    time.sleep = lambda _: (print("waited"), pathlib.Path("until").write_text("{then}\\n"))
try:
    rejoin.{call}()
    print("allowed")
except OSError as error:
    print(type(error).__name__)
"""
    env = {"RACKWARD_CONTROL": str(tmp_path), "RACKWARD_NODE": "a"}
    ended = subprocess.run(
        [sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.stdout.split() == ["waited", outcome], ended.stderr
    confirmed = call == "confirm_checkpoint" and outcome == "allowed"
    assert (tmp_path / "in").read_text() == "saved\n" * confirmed


def test_a_crash_is_not_called_an_exit(said):
    lines = said("sys.excepthook = lambda *_: None; progress(1); 1 / 0", status=1)
    assert [line[0] for line in lines] == ["step"]


def test_a_full_fifo_does_not_block(said):
    assert 1000 < len(said("for n in range(20_000): checkpointed(n)")) < 20_000


@pytest.mark.parametrize("control", ["", "/nowhere"])
def test_with_nobody_to_hear_they_do_nothing(said, control):
    assert said("with computing(): progress(1)\ncheckpointed(1)", control) == []


def test_what_is_no_step_is_left_out(said):
    code = "for n in None, 'a\\nsaved', -1, 2**63, float('nan'), float('inf'): progress(n); checkpointed(n)"
    assert said(code) == []


def test_only_the_standard_library_is_imported(said):
    foreign = "{name.split('.')[0] for name in sys.modules if name[0] != '_'} - sys.stdlib_module_names"
    assert said(f"progress(1); assert {foreign} == {{'rackward'}}, {foreign}")
