"""Cases that test_sharded_training.py runs as the only rank of a job, so that no other test imports torch."""

import gc
import json
import os
import time
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from rackward.node.training import elastic
from rackward.node.training.group import OutdatedError


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def change_state(**changes):
    control = Path(os.environ["RACKWARD_CONTROL"])
    state = json.loads((control / "state").read_text())
    (control / "new").write_text(json.dumps(state | {key: how(state[key]) for key, how in changes.items()}))
    (control / "new").replace(control / "state")


def count_to(last, folder, box, **options):
    def train(job):
        return [(job.commit(), step)[1] for step in job.steps(last, box=box)]

    return elastic.run(train, checkpoints=folder, **options)


def test_all_kinds_of_state_come_back_from_a_checkpoint(tmp_path):
    plain = {1: (0.9, float("inf")), "a": [None, True, ["tensor", 0]], (2, 3): Counter({30: 1})}
    tensors = [torch.rand(3, 2).T.bfloat16(), torch.tensor(7), torch.empty(0, 4), torch.tensor([True])]
    assert count_to(2, tmp_path, Box([plain, tensors])) == [1, 2]

    box = Box()
    assert count_to(3, tmp_path, box) == [3]

    assert repr(box.value[0]) == repr(plain)
    torch.testing.assert_close(box.value[1], tensors, rtol=0, atol=0)


def test_a_loop_that_is_left_early_is_saved(tmp_path):
    def train(job):
        for step in job.steps(100, box=Box()):
            job.commit()
            if step == 25:
                break

    elastic.run(train, checkpoints=tmp_path, save_every=10)

    assert count_to(26, tmp_path, Box()) == [26]


def test_a_checkpoint_that_is_cut_short_is_refused(tmp_path):
    count_to(1, tmp_path, Box(torch.ones(9)))
    file = tmp_path / "step-1/shard-0-of-1"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        count_to(2, tmp_path, Box())


def test_state_that_cannot_be_sent_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(TypeError, match=r"state\['box'\]\['value'\] is a set"):
        count_to(0, tmp_path, Box({1}))


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda job: None, ValueError, "without job.commit"),
        (lambda job: (job.commit(), job.commit()), ValueError, "once in each step"),
        (lambda job: job.mesh, ValueError, "sharded=True"),
        (lambda job: torch.ones(2) @ torch.ones(3), RuntimeError, "size"),
    ],
)
def test_a_mistake_is_not_taken_for_a_lost_peer(tmp_path, body, error, message):
    with pytest.raises(error, match=message):
        elastic.run(lambda job: [body(job) for _ in job.steps(2)], checkpoints=tmp_path, timeout=5)


def test_steps_and_checkpoints_are_reported_and_a_request_to_save_is_confirmed(tmp_path):
    control = Path(os.environ["RACKWARD_CONTROL"])
    fifos = [os.open(control / name, os.O_RDWR | os.O_NONBLOCK) for name in ("progress", "in")]

    def train(job):
        for step in job.steps(7):
            change_state(save=lambda _, step=step: step == 2)
            job.commit()

    elastic.run(train, checkpoints=tmp_path, save_every=5)

    progress, confirmed = (os.read(fifo, 9999).decode().splitlines() for fifo in fifos)
    assert [line for line in progress if "check" in line] == [f"checkpointed {step}" for step in (2, 5, 7)]
    assert progress[-2].startswith("step 7 ") and confirmed == ["saved"]


def test_generations_leave_no_model_or_descriptor_behind(tmp_path):
    models, alive, descriptors = [], [], []

    def train(job):
        model = fully_shard(torch.nn.Linear(2, 2), mesh=job.mesh)
        optimizer = torch.optim.Adam(model.parameters())
        models.append(weakref.ref(model))
        for step in job.steps(12, model=model, optimizer=optimizer):
            model(torch.ones(2)).sum().backward()
            job.commit(optimizer.step)
            if step % 2:
                alive.append(sum(one() is not None for one in models))
                descriptors.append(len(os.listdir("/proc/self/fd")))
                change_state(generation=lambda number: number + 1, master_port=lambda port: port + 1)

    gc.disable()
    elastic.run(train, checkpoints=tmp_path, sharded=True)

    assert len(models) == 7 and alive == [1] * 6
    assert descriptors[-1] <= descriptors[1] + 1  # the watcher may have the state open


@pytest.mark.parametrize(
    ("later", "hosts", "finished"), [(1, "az", True), (2, "az", False), (1, "za", False), (1, "a", False)]
)
def test_only_a_growth_lets_the_step_under_way_finish(tmp_path, later, hosts, finished):
    committed = []
    change_state(master_port=lambda port: port + 1)  # the store of the case before may linger

    def train(job):
        try:
            for step in job.steps(3):
                change_state(generation=lambda number: number + later, hosts=lambda _: list(hosts))
                time.sleep(0.2)  # for the watcher to see it
                job.commit()
                committed.append(step)
        except OutdatedError:
            return "left"
        finally:
            change_state(hosts=lambda _: ["a"])

    assert elastic.run(train, checkpoints=tmp_path) == "left"
    assert committed == [1] * finished
