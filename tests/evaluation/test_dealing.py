from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.evaluation.dealing import deal, slots_for


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 5), st.booleans())
def test_each_episode_is_dealt_once_with_a_seed_and_task_that_no_layout_changes(
    episodes, slots, tasks, per_slot
):
    def dealt(blocks):
        return [
            (number, block.seeds[slot], None if block.tasks is None else block.tasks[slot])
            for block in blocks
            for slot, number in enumerate(block.episodes)
        ]

    blocks = deal(episodes, 3, slots, range(tasks), per_slot)
    numbers, seeds, chosen = zip(*dealt(blocks), strict=True)
    assert list(numbers) == list(range(episodes)) and len(set(seeds)) == episodes
    assert dealt(blocks) == dealt(deal(episodes, 3, 1, range(tasks), True))
    assert all(len(block.seeds) == slots for block in blocks)
    if tasks:
        counts = [Counter(chosen)[task] for task in range(tasks)]
        assert max(counts) - min(counts) <= 1
        assert per_slot or all(len(set(block.tasks)) == 1 for block in blocks)


def test_neighbouring_seeds_share_no_episode():
    zero, one = (set(deal(50, seed, 50, [], True)[0].seeds) for seed in (0, 1))
    assert not zero & one


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 5000), st.integers(1, 64))
def test_copies_never_play_filler_and_no_block_is_wider_than_in_training(episodes, most):
    assert episodes % slots_for(episodes, False, most) == 0
    assert all(1 <= slots_for(episodes, batched, most) <= most for batched in (False, True))


def test_blocks_spread_over_workers_and_widen_with_the_work():
    assert [slots_for(50, False, 8), slots_for(50, True, 32), slots_for(10_007, True, 256)] == [2, 5, 256]
