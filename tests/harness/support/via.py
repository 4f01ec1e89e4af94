"""A stand-in for ssh, run as `via.py FOLDER NODE LINE`.

As under ssh, the far side has its own session, variables and working directory, and hears of this process's
death only through its pipes. The files `FOLDER/NODE.refuses` and `FOLDER/NODE.hangs` make it unreachable.
"""

import _thread
import os
import signal
import sys
import time


def copy(source: int, sink: int, done: _thread.LockType) -> None:
    try:
        while data := os.read(source, 65536):
            while data:
                data = data[os.write(sink, data) :]
    except OSError:
        pass
    os.close(source)
    os.close(sink)
    done.release()


def main(folder: str, node: str, line: str) -> int:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(255))  # as ssh does
    if os.path.exists(f"{folder}/{node}.refuses"):
        print(f"via: cannot connect to {node}", file=sys.stderr)
        return 255
    if os.path.exists(f"{folder}/{node}.hangs"):
        time.sleep(600)
    if line.startswith("rw_token="):
        with open(f"{folder}/{node}.probes", "a") as probes:
            probes.write("\n")
    (far_in, near_in), (near_out, far_out), (near_err, far_err) = os.pipe(), os.pipe(), os.pipe()
    far = (far_in, far_out, far_err)
    os.makedirs(temporary := f"{folder}/{node}.tmp", exist_ok=True)
    os.chdir("/")
    pid = os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", line],
        {"PATH": os.environ["PATH"], "TMPDIR": temporary, "TEST_SITE": folder, "TEST_NODE": node},
        file_actions=[(os.POSIX_SPAWN_DUP2, descriptor, number) for number, descriptor in enumerate(far)],
        setsid=True,
        setsigdef=[13, 25],  # Python ignores SIGPIPE and SIGXFSZ
    )
    for descriptor in far:
        os.close(descriptor)
    locks = [_thread.allocate_lock() for _ in far]
    for ends, lock in zip([(0, near_in), (near_out, 1), (near_err, 2)], locks, strict=True):
        lock.acquire()
        _thread.start_new_thread(copy, (*ends, lock))
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    for lock in locks[1:]:
        lock.acquire()
    return status if status >= 0 else 255


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
