"""What a shrunken job is said to wait for."""

import pytest

from rackward.analysis.explain.growth import ways_to_grow, why_small
from rackward.events.jobs import Terms
from support.scenario import Scenario


def said(s):
    return why_small(s.cluster, s.cluster.jobs["llm"], s.world.now)


def shrunk(terms, **spec):
    s = Scenario({"a": 16, "b": 16})
    s.submit("llm", 32, terms, slice=16, min_nodes=16, **spec)
    assert said(s) == ""
    s.break_nodes("a01")
    return s


def test_it_names_each_thing_that_a_growth_waits_for():
    s = shrunk(Terms(carries_on=True))
    assert said(s).startswith("it has 16 of its 32 nodes, and grows no sooner than ")

    s.wait(120)
    assert said(s).endswith("grows when a rack has 16 free nodes for it")

    assert "the return of some of a01" in ways_to_grow(s.cluster, s.cluster.jobs["llm"])

    s.mend("a01")
    s.wait(120)
    assert said(s) == ""


@pytest.mark.parametrize(
    ("terms", "spec", "words"),
    [
        (Terms(), {}, "it is not restart-safe and its checkpoints are not seen"),
        (Terms(carries_on=True), {"time_limit": 70.0}, "ends too soon for growth to pay"),
    ],
)
def test_it_says_why_a_job_will_not_grow(terms, spec, words):
    assert said(shrunk(terms, **spec)).endswith(words)
