import pytest

from rackward.node.training.sources import Holding, Sources, Version, find_sources

OLD, NEW = Version(3, 7), Version(3, 8)
A, B = Holding(0, 2, NEW), Holding(1, 2, NEW)


@pytest.mark.parametrize(
    ("holdings", "expected"),
    [
        pytest.param([A, B, A, B], [0, 1, 2, 3], id="nothing travels after a shrink"),
        pytest.param([None, B, A, B], [2, 1, 2, 3], id="a newcomer's peer is in the other slice"),
        pytest.param([None, B, A, None], [2, 1, 2, 1], id="each slice has lost another shard"),
        pytest.param([A, B, A, B, *[None] * 4], [0, 1, 2, 3] * 2, id="the peers share the sending"),
        pytest.param([B, A], [1, 0], id="ranks have changed places within a slice"),
        pytest.param([A, Holding(1, 2, OLD, NEW)], [0, 1], id="one is behind, and has its gradients"),
        pytest.param([A, Holding(1, 2, OLD), A, B], [0, 3, 2, 3], id="one is behind, and has none"),
        pytest.param([A, Holding(1, 2, Version(1, 9)), A, B], [0, 3, 2, 3], id="one is of a run given up"),
    ],
)
def test_each_rank_gets_its_shard_at_the_newest_step(holdings, expected):
    assert find_sources(holdings, 2) == Sources(NEW, expected)


def test_a_step_that_nobody_has_applied_is_repeated():
    assert find_sources([Holding(0, 2, OLD, NEW), Holding(1, 2, OLD)], 2) == Sources(OLD, [0, 1])


@pytest.mark.parametrize(
    "holdings",
    [
        pytest.param([None, None], id="a start"),
        pytest.param([A, None, A, None], id="both copies are lost"),
        pytest.param([A, Holding(1, 2, OLD)], id="the only copy is behind"),
        pytest.param([Holding(0, 4, NEW), Holding(1, 4, NEW)], id="the slice has another size"),
    ],
)
def test_a_shard_with_no_live_copy_has_no_source(holdings):
    assert find_sources(holdings, 2) is None
