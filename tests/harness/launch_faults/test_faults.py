import pytest

from launch_faults.bugs import BUGS
from launch_faults.storm import Storm

pytestmark = pytest.mark.full


@pytest.fixture
def folder(tmp_path_factory):
    """A short path, since it holds sockets."""
    return tmp_path_factory.mktemp("storm")


def test_no_two_processes_act_as_one_rank(folder, nats_binary):
    storm = Storm(folder, nats_binary, seed=0, faults=40, jobs=4)
    assert storm.play() == [], f"See {folder}"
    assert storm.hits.total() >= 40 and storm.found.handovers > 0


@pytest.mark.parametrize("bug", BUGS)
def test_a_broken_fence_is_found(folder, nats_binary, bug):
    storm = Storm(folder, nats_binary, seed=0, faults=4, jobs=1, kinds=["rejected node"], bug=bug)
    failures = "\n".join(storm.play())
    assert "Two processes acted as rank" in failures
    assert ("processes are left" in failures) == (bug == "watchdog_does_not_kill")
