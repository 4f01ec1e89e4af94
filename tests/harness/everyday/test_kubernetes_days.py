"""Ordinary days on a real Kubernetes control plane. `make everyday` repeats a seed, or plays others."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from everyday.frame import draw, play_seed
from everyday.kubernetes.acts import VARIETIES, variety


def play(seeds, acts, nats_binary):
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda seed: play_seed("kubernetes", seed, acts, nats_binary), seeds))
    assert not [result for result in results if result.findings], "\n".join(r.report() for r in results)


def test_ten_seeds_between_them_play_every_kind_of_workload_and_every_act_of_its_owner():
    acts = [act for seed in range(1, 11) for act in draw("kubernetes", seed, 30)]
    assert {variety(act.verb, act.details) for act in acts} >= VARIETIES.keys()
    done = {(act.verb, act.subject.rstrip("0123456789")) for act in acts}
    assert {verb for verb, _ in done} >= {"suspend", "resume", "finish", "delete", "cancel", "resize"}
    assert done >= {("scale", kind) for kind in ("sts", "deployment", "lws", "raycluster", "pytorchjob")}
    assert done >= {("roll", "sts"), ("roll", "deployment")}


def test_rackward_harms_nobody_on_a_short_day(nats_binary):
    play((2,), 9, nats_binary)


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", (1, 5))
def test_rackward_harms_nobody_on_a_whole_day(seed, nats_binary):
    play((seed, seed + 1), 30, nats_binary)
