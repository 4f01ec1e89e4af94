"""Makes several training processes of a node's one, as `torchrun` would."""

import os
import signal
import sys

_SENT_TO_ALL = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def fork(count: int) -> None:
    """Returns in each child. The parent exits with the first failure, and kills the other children then."""
    sys.stdout.flush()
    sys.stderr.flush()
    children = set()
    for local_rank in range(count):
        if not (pid := os.fork()):
            os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(count))
            return
        children.add(pid)
    for number in _SENT_TO_ALL:  # `launch` signals the process group, and kills it once this process ends
        signal.signal(number, signal.SIG_IGN)
    failure = 0
    while children and not failure:
        pid, status = os.wait()
        if pid in children:
            children.remove(pid)
            failure = os.waitstatus_to_exitcode(status)
    for pid in children:
        os.kill(pid, signal.SIGKILL)
    os._exit(failure if failure >= 0 else 128 - failure)
