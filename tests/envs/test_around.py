"""Wrappers, stacked frames, parts of spaces and curves from `info`, from training to the export."""

import gymnasium
import numpy as np
import pytest

import rlops
from tests.commands import TINY, result_of, train
from tests.envs import guests
from tests.envs.quick_runs import QuickRun, guest
from tests.evaluation.support import rows_of
from tests.sampling.rigs import env_of, sampler_of

LEARN = ("algo.train_batch_size=256", "algo.minibatch_size=64", "algo.num_epochs=4", "algo.lr=3e-3")
CLIP_AND_LIVES = (
    "env.wrappers=[{_target_:gymnasium.wrappers.ClipReward,max_reward:0.5},"
    "{_target_:tests.envs.guests.LifeLost}]"
)


def vector_timer(num_envs, mode):
    makers = [lambda: guests.LifeLost(gymnasium.wrappers.ClipReward(guests.Timer(), 0, 0.5))] * num_envs
    return gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)


def sb3_timer(num_envs):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    return VecNormalize(DummyVecEnv([lambda: guests.LifeLost(guests.Timer())] * num_envs), norm_obs=False)


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ([*guest("Timer"), CLIP_AND_LIVES], (12, 6)),
        ([*guest("Timer"), CLIP_AND_LIVES, "env.returns=wrapped"], (1, 2)),
        (["env=batched", f"env.target={__name__}:vector_timer", "+env.kwargs.mode=NextStep"], (12, 6)),
        (["env=batched", f"env.target={__name__}:vector_timer", "+env.kwargs.mode=SameStep"], (12, 6)),
        (["env=batched", f"env.target={__name__}:sb3_timer"], (12, 6)),
    ],
)
def test_returns_are_the_env_s_own_over_whole_games(tmp_path, args, expected):
    run = QuickRun(tmp_path, *args, *TINY, "parallel.envs_per_worker=4")
    assert (run.metrics["return_mean"], run.metrics["episode_length_mean"]) == expected
    assert run.evaluated_return(4) == expected[0]


def test_the_learner_gets_the_wrapped_rewards_and_ends():
    env = env_of(*guest("Timer"), CLIP_AND_LIVES, slots=1)
    rows = sampler_of(env).sample(8).transitions["agent"].rows
    assert rows["obs"][:, 0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    assert (set(rows["rewards"].tolist()), rows["terminateds"].tolist()) == ({0.5}, [False, True] * 4)


def test_atari_s_usual_wrappers_report_whole_games_unclipped():
    import ale_py  # noqa: F401

    names = ("EpisodicLifeEnv", "ClipRewardEnv")
    wrappers = ",".join(f"{{_target_:stable_baselines3.common.atari_wrappers.{name}}}" for name in names)
    args = ("env.id=ALE/SpaceInvaders-v5", "+env.kwargs.obs_type=ram", f"env.wrappers=[{wrappers}]")
    env = env_of(*args, "+env.kwargs.repeat_action_probability=0", slots=1)
    game, steps = env.user_env(0).unwrapped, []
    act = game.ale.act
    game.ale = type("Recorded", (), {"__getattr__": lambda _, name, ale=game.ale: getattr(ale, name)})()
    game.ale.act = lambda *action: steps.append((act(*action), game.ale.game_over())) or steps[-1][0]
    rollout = sampler_of(env).sample(1200)
    rewards, over = zip(*steps, strict=True)
    learned = rollout.transitions["agent"].rows
    assert rollout.episodes.returns[0, 0] == sum(rewards[: over.index(True) + 4]) > 0
    assert learned["rewards"].max() == 1 and learned["terminateds"].sum() >= 3 * len(rollout.episodes.lengths)


def test_stacked_frames_are_those_of_gymnasium_s_wrapper():
    env = env_of("env.target=tests.envs.guests:Timer", "env.frame_stack=3", slots=1)
    found = sampler_of(env).sample(12).transitions["agent"]
    by_hand = gymnasium.wrappers.FrameStackObservation(guests.Timer(), 3)
    expected = [by_hand.reset()[0], *(by_hand.step(0)[0] for _ in range(6))]
    np.testing.assert_array_equal(found.rows["obs"], np.array(expected[:-1] * 2)[..., 0])
    np.testing.assert_array_equal(found.ends["next_obs"][0], expected[-1][:, 0])


def test_a_stack_and_wrappers_hold_in_evaluation_load_policy_and_the_export(tmp_path):
    shift = "env.wrappers=[{_target_:gymnasium.wrappers.RescaleObservation,min_obs:-3.0,max_obs:3.0}]"
    run = QuickRun(tmp_path, *guest("Recall"), *LEARN, "env.frame_stack=2", shift, "stop.env_steps=3072")
    assert run.evaluated_return(20) == 1
    policy, (session, about) = run.policy(), run.exported()
    env = policy.wrap(guests.Recall())
    for seed in range(8):
        policy.reset()
        first = env.reset(seed=seed)[0]
        second = env.step(policy.act(first))[0]
        (exported,) = session.run(None, {"observation": np.stack([first, second])[None]})
        assert policy.act(second) == exported[0] == env.unwrapped.bit
    assert (about["frame_stack"], about["wrappers"][0]["min_obs"]) == (2, -3)


def test_a_dropped_part_is_never_read(tmp_path):
    run = QuickRun(tmp_path, *guest("WithText"), *TINY, "env.drop_keys=[task]")
    assert run.evaluated_return(2) == 12
    assert run.policy().act(guests.WithText().reset()[0]) in (0, 1)


def test_numbers_in_the_last_info_become_curves_and_columns(project):
    run = rlops.train(*TINY, "parallel=subprocess", "parallel.envs_per_worker=2", env=guests.Reports)
    assert run.result["info_means"] == {"is_success": 1, "parts/time": 6}
    assert run.metrics["info/parts/time"].iloc[-1] == 6
    assert run.evaluate(episodes=2, out="scored")["info_means"] == run.result["info_means"]
    assert [float(row["info/is_success"]) for row in rows_of(project / "scored")] == [1, 1]


def test_rllib_s_sampler_reports_them_too(tmp_path):
    train(tmp_path, *guest("Reports"), *TINY, "sampler=rllib", "env.frame_stack=2", CLIP_AND_LIVES)
    assert result_of(tmp_path)["info_means"] == {"is_success": 1, "parts/time": 6}
    assert result_of(tmp_path)["return_mean"] == 12


@pytest.mark.parametrize("network", ["mlp", "lstm"])
def test_the_critic_s_part_reaches_the_critic_alone(tmp_path, network):
    run = QuickRun(tmp_path, *guest("Privileged"), *LEARN, f"policy={network}", "stop.env_steps=3072")
    assert run.metrics["learner/explained_variance"] > 0.8
    policy, own = run.policy(), np.float32([0.3])
    given = [{"policy": own, "critic": np.float32([secret])} for secret in (0, 1)] + [{"policy": own}]
    assert len({policy.reset() or policy.act(each).item() for each in given}) == 1
    assert {each.name for each in run.exported()[0].get_inputs()} - {"state"} == {"observation.policy"}


@pytest.mark.parametrize("more", [(), ("policy.target=tests.envs.guests:ReadsTheDict", "algo.lr=0.05")])
def test_an_image_and_a_vector_are_both_learned_from(tmp_path, more):
    run = QuickRun(
        tmp_path, *guest("Camera"), *LEARN[:-1], *(more or ["algo.lr=1e-3"]), "stop.env_steps=2048"
    )
    assert run.evaluated_return(20) == 1


@pytest.mark.parametrize(
    "bounds", [(0, "inf"), ("-inf", 3), (-1e9, 1e9), (0, 1e30), (-3, 4, True), (-1e9, 1e9, True)], ids=str
)
def test_any_bounds_are_learned_within(tmp_path, bounds):
    kwargs = dict(zip(("low", "high", "whole"), bounds, strict=False))
    assert (
        QuickRun(tmp_path, *guest("Aim", **kwargs), *LEARN, "stop.env_steps=4096").evaluated_return(1) > -0.3
    )
