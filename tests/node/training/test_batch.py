import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackward.node.training.batch import parts


@given(st.integers(1, 200), st.integers(1, 40), st.none() | st.integers(1, 20))
def test_every_sample_counts_the_same_at_any_size(batch, size, at_most):
    by_rank = [parts(batch, rank, size, at_most) for rank in range(size)]
    counts = [0.0] * batch
    for samples, weight in (part for own in by_rank for part in own):
        assert 1 <= len(samples) <= (at_most or batch)
        for sample in samples:
            counts[sample] += weight / len(samples) / size  # a mean in the part, then one over the processes

    assert counts == pytest.approx([1 / batch] * batch)
    assert len({len(own) for own in by_rank}) == 1


def test_a_shrunken_job_makes_more_passes():
    assert [len(parts(64, 0, size, at_most=8)) for size in (8, 6, 4)] == [1, 2, 2]


@pytest.mark.parametrize(("batch", "at_most"), [(0, None), (8, 0), (-1, 4)])
def test_a_batch_of_nothing_is_refused(batch, at_most):
    with pytest.raises(ValueError, match="at least one sample"):
        parts(batch, 0, 2, at_most)
