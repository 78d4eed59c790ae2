"""Whatever the spaces, a policy trains, is saved, and acts alike through `load_policy` and ONNX."""

import os
import shutil

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import rlops
from rlops.envs.space_parts import dotted, parts_of, pick
from tests.commands import ROOT, TINY, Command, result_of
from tests.envs.guests import Camera
from tests.envs.quick_runs import QuickRun

DRAWS = int(os.environ.get("RLOPS_TEST_DRAWS", 8))
BOUNDS = [(-1, 1), (3, 3.5), (0, np.inf), (-np.inf, -2), (-np.inf, np.inf), (-1e30, 1e30)]


def draw_space(random, is_action, depth=0):
    kind = random.choice(2) if depth == 0 else random.integers(2 * (depth > 1), 8)
    shape = tuple(random.integers(1, 4, random.integers(1, 3)).tolist())
    if kind < 2:
        parts = [draw_space(random, is_action, depth + 1) for _ in range(random.integers(1, 4))]
        return spaces.Tuple(parts) if kind else spaces.Dict(list(zip("zam", parts, strict=False)))
    if kind == 2:
        return spaces.Discrete(random.integers(1, 5), start=random.integers(-3, 3))
    if kind == 3:
        return spaces.MultiDiscrete(random.integers(2, 4, shape), start=random.integers(-3, 3, shape))
    if kind == 4:
        return spaces.MultiBinary(shape)
    if kind == 5:
        return spaces.Box(-2, random.choice([3, 500]), shape, random.choice([np.int32, np.int64]))
    if kind == 6 and not is_action:
        return spaces.Box(0, 255, [(9, 8, 3), (3, 8, 9), (8, 8)][random.integers(3)], np.uint8)
    low, high = BOUNDS[random.integers(len(BOUNDS) - (not is_action))]
    return spaces.Box(low, high, shape, random.choice([np.float32, np.float64]))


class Drawn(gymnasium.Env):
    def __init__(self, draw):
        random = np.random.default_rng(draw)
        self.observation_space, self.action_space = draw_space(random, False), draw_space(random, True)
        self.observation_space.seed(draw)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space, action
        reward = np.sin(spaces.flatten(self.action_space, action)).mean()
        return self.observation_space.sample(), reward, self.np_random.random() < 0.2, False, {}


@pytest.mark.parametrize("draw", range(DRAWS))
def test_any_spaces_train_and_export(tmp_path, draw):
    options = (f"algo={('ppo', 'appo')[draw % 4 == 3]}", f"env.normalize_obs={draw % 3 == 1}", "algo.lr=0.01")
    run = QuickRun(tmp_path, f"env.target={__name__}:Drawn", f"+env.kwargs.draw={draw}", *TINY, *options)
    assert np.isfinite(run.evaluated_return(2))
    env, greedy, sampling, (session, _) = (
        Drawn(draw),
        run.policy(),
        run.policy(stochastic=True),
        run.exported(),
    )
    for _ in range(10):
        obs = env.observation_space.sample()
        action = greedy.act(obs)
        assert action in env.action_space and sampling.act(obs) in env.action_space
        inputs = {
            dotted(("observation", *path)): np.asarray(pick(obs, path), part.dtype)[None]
            for path, part in parts_of(env.observation_space)
        }
        for path, part in parts_of(env.action_space):
            (found,) = session.run([dotted(("action", *path))], inputs)
            assert found[0] in part
            np.testing.assert_allclose(found[0], pick(action, path), atol=1e-3)


def test_a_stored_run_with_an_encoder_per_part_exports_and_resumes(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/parts-format-2", tmp_path / "run")
    Command("export", tmp_path, f"run={run}", "out=out", "formats=[onnx]").wait()
    session = onnxruntime.InferenceSession(next((tmp_path / "out").rglob("policy.onnx")))
    stored, env = rlops.load_policy(run), Camera()
    Command("launch", tmp_path, f"resume={run}", "stop.env_steps=4352").wait()
    assert result_of(tmp_path)["env_steps"] == 4352
    resumed = rlops.load_policy(run)
    for seed in range(10):
        obs, _ = env.reset(seed=seed)
        inputs = {each.name: obs[each.name.partition(".")[2]][None] for each in session.get_inputs()}
        (exported,) = session.run(["action.side"], inputs)
        assert stored.act(obs)["side"] == resumed.act(obs)["side"] == exported[0] == env.side
