import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.algorithms.replay import BlockReplayBuffer


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 200), st.lists(st.integers(1, 150), min_size=1, max_size=6))
def test_it_holds_the_newest_rows_in_order(capacity, counts):
    buffer, added = BlockReplayBuffer(capacity), 0
    for count in counts:
        buffer.add_rows({"rewards": np.arange(added, added + count)})
        added += count
        assert buffer.all_rows()["rewards"].tolist() == list(range(added - buffer.rows, added))
        block = -(-capacity // 32)
        assert min(added, capacity - block + 1) <= buffer.rows < capacity + block


def test_draws_are_uniform_and_keep_a_row_together():
    buffer = BlockReplayBuffer(64)
    buffer.add_rows({"rewards": np.arange(99), "obs": -np.arange(99)[:, None]})
    drawn = buffer.sample_rows(63_000, np.random.default_rng(0))
    assert (drawn["obs"][:, 0] == -drawn["rewards"]).all()
    counts = np.bincount(drawn["rewards"])
    assert counts[:36].sum() == 0 and 880 < counts[36:].min() <= counts[36:].max() < 1120


def test_rows_without_a_mask_allow_every_action():
    buffer = BlockReplayBuffer(64)
    for columns in ({}, {"next_action_mask": np.array([[True, False]])}, {}):
        buffer.add_rows({"rewards": np.zeros(1)} | columns)
    assert buffer.all_rows()["next_action_mask"].tolist() == [[True, True], [True, False], [True, True]]
