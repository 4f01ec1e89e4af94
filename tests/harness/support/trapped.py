"""Runs an example unchanged, but with traps, so that a fault meets the very moment that a test is about.

A trap is WHO:WHERE:N. WHO is a node, or a node and a local rank as in `n1.0`. At the Nth call of WHERE, the
process leaves the file NODE.hangs and hangs. At `vote` it takes part in the vote on step N, and then fails as
if the answer had not reached it. At `shut` it leaves its sockets open that time, as if gloo had
missed their closing. A process that unpickles fails.

If there is a file `limit`, the helper begins no step above the number in it.
"""

import itertools
import os
import runpy
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from rackward.node.training import group
from rackward.node.training.elastic import Job
from rackward.node.training.memory import Memory

NODE = os.environ["RACKWARD_NODE"]


def refuse_pickles(event, arguments):
    if event == "pickle.find_class":
        Path("unpickled").write_text(repr(arguments))
        os._exit(1)


def hang(*_):
    Path(f"{NODE}.hangs").touch()
    threading.Event().wait()


def miss_the_answer(*_):
    Path(f"{NODE}.missed").touch()
    raise dist.DistNetworkError("the answer to the vote is lost")


def set_trap(who, owner, name, count, spring):
    real, calls = getattr(owner, name), itertools.count(1)

    def call(*arguments, **options):
        if next(calls) == count and who in (NODE, f"{NODE}.{os.getenv('LOCAL_RANK')}"):
            spring(*arguments)
        return real(*arguments, **options)

    setattr(owner, name, call)


def steps_within_limit(job, *arguments, steps=Job.steps, **state):
    limit = Path("limit")
    for step in steps(job, *arguments, **state):
        while limit.exists() and step > int(limit.read_text()):
            time.sleep(0.05)
        yield step


def main():
    traps, *sys.argv = sys.argv[1:]
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    import model

    sys.addaudithook(refuse_pickles)
    torch.load = dist.distributed_c10d._unpickler = lambda *_, **__: refuse_pickles(
        "pickle.find_class", "torch"
    )
    Job.steps = steps_within_limit
    owners = {"train_step": model.Trainer, "backward": torch.Tensor}
    for who, where, count in (trap.split(":") for trap in traps.split()):
        if where == "vote":
            set_trap(who, Memory, "apply", int(count), miss_the_answer)
        elif where == "shut":
            set_trap(who, group, "shut", int(count), list.clear)
        else:
            set_trap(who, owners.get(where, dist), where, int(count), hang)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
