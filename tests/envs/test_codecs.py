import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.envs.actions import ActionCodec
from rlops.envs.seeding import SlotStreams
from rlops.envs.space_json import space_from_json, space_to_json
from rlops.envs.spaces import ObservationCodec
from rlops.errors import ConfigError

LEAVES = st.sampled_from(
    [
        spaces.Box(-np.inf, np.inf, (2, 3)),
        spaces.Box(np.array([0, -5]), np.array([3, 9]), dtype=np.int64),
        spaces.Box(0, 1, ()),
        spaces.Discrete(4, start=-2),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -1]]),
        spaces.MultiBinary([2, 2]),
    ]
)
SPACES = st.recursive(
    LEAVES,
    lambda parts: st.lists(parts, min_size=1, max_size=3).flatmap(
        lambda chosen: st.sampled_from(
            [spaces.Tuple(chosen), spaces.Dict(list(zip("zab", chosen, strict=False)))]
        )
    ),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(SPACES)
def test_single_and_batched_encoding_equal_gymnasiums_flatten(space):
    space.seed(0)
    samples = [space.sample() for _ in range(3)]
    expected = np.array([spaces.flatten(space, each) for each in samples], np.float32)
    codec = ObservationCodec(space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False))))
    assert codec.space == space
    rows = np.full((3, codec.size), 9, np.float32)
    for sample, row in zip(samples, rows, strict=True):
        codec.write_one(sample, row)
    np.testing.assert_array_equal(rows, expected)
    np.testing.assert_array_equal(
        codec.encode(concatenate(space, samples, create_empty_array(space, 3)), 3), expected
    )


def test_an_image_stays_uint8_and_a_mask_is_no_input():
    codec = ObservationCodec(
        spaces.Dict(image=spaces.Box(0, 255, (4, 4), np.uint8), action_mask=spaces.MultiBinary(3))
    )
    assert (codec.dtype, codec.size, codec.has_mask) == (torch.uint8, 16, True)


def test_box_actions_are_rescaled_where_bounded():
    space = spaces.Box(np.float32([[0, -np.inf, 1]]), np.float32([[10, np.inf, np.inf]]))
    actions = torch.tensor([[-1.0, -7, 0], [0.5, 7, 3], [4, 0, -3]])
    assert ActionCodec(space).to_numpy(actions).tolist() == [[[0, -7, 2]], [[7.5, 7, 5]], [[10, 0, 1]]]
    assert ActionCodec(space, literal_bounds=True).to_numpy(actions)[:, 0, 2].tolist() == [1, 3, 1]


@pytest.mark.parametrize(
    ("low", "high", "decoded"),
    [(-1e9, 1e9, 0.5), (-3e38, 3e38, 0.5), (0, 1e30, 1.5), (-np.inf, -50, -50.5), (2e6, 4e6, 3.5e6)],
)
def test_a_huge_bound_means_none_unless_the_other_is_like_it(low, high, decoded):
    assert ActionCodec(spaces.Box(low, high, (1,))).to_numpy(torch.tensor([[0.5]])).item() == decoded


def test_discrete_actions_begin_at_the_spaces_start():
    assert ActionCodec(spaces.Discrete(3, start=-1)).one_by_one(torch.tensor([0, 2])) == [-1, 1]
    codec = ActionCodec(spaces.MultiDiscrete([[2], [3]], start=[[5], [0]]))
    assert codec.to_numpy(torch.tensor([[1, 2]])).tolist() == [[[6], [2]]]


@pytest.mark.parametrize("codec", [ObservationCodec, ActionCodec])
def test_other_spaces_are_refused(codec):
    with pytest.raises(ConfigError, match="Text"):
        codec(spaces.Text(3))


def test_a_slots_stream_depends_on_its_seed_alone():
    alone = SlotStreams(np.array([7])).uniform(np.array([0]), (6,))
    streams = SlotStreams(np.array([5, 6, 7]))
    streams.uniform(np.array([0]), (9,))
    together = np.hstack([streams.uniform(np.array([1, 2]), (3,)) for _ in range(2)])
    assert together[1].tolist() == alone[0].tolist() != together[0].tolist()
    draws = SlotStreams(np.arange(200)).uniform(np.arange(200), (200,))
    assert (draws.mean(), draws.var()) == pytest.approx((1 / 2, 1 / 12), abs=0.005)
    assert abs(np.corrcoef(draws[:-1].ravel(), draws[1:].ravel())[0, 1]) < 0.02
