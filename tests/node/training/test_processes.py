import subprocess
import sys

import pytest


def forked(code):
    program = f"import os, signal, time\nfrom rackward.node.training.processes import fork\nfork(3)\n{code}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_each_process_has_its_local_rank():
    ended = forked("os.write(1, '{LOCAL_RANK}/{LOCAL_WORLD_SIZE} '.format(**os.environ).encode())")
    assert (ended.returncode, sorted(ended.stdout.split())) == (0, ["0/3", "1/3", "2/3"])


@pytest.mark.parametrize(("end", "status"), [("exit(7)", 7), ("signal.raise_signal(9)", 137)])
def test_one_failure_ends_the_others_and_is_the_nodes_status(end, status):
    assert forked(f"{end} if os.environ['LOCAL_RANK'] == '1' else time.sleep(900)").returncode == status
