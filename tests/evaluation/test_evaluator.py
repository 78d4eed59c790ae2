from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from rlops.errors import ConfigError, Failure
from rlops.evaluation.summary import notes_on, summarise
from tests.config.support import load
from tests.evaluation.envs import LONG, SHORT, Mix
from tests.evaluation.support import ENVS, TWO_PRIZES, random_policies, run_episodes

MIX = f"env.target={ENVS}:Mix"
VECTOR = f"env=batched env.target={ENVS}:mix_vector +env.kwargs.mode="
NOTE = f"{ENVS}:note"


@pytest.mark.parametrize("slots", [None, 8])
@pytest.mark.parametrize(
    "line",
    [
        MIX,
        f"env=batched env.target={ENVS}:MixBatch",
        *(VECTOR + mode for mode in ("NEXT_STEP", "SAME_STEP", "DISABLED")),
    ],
)
def test_a_mix_of_short_and_long_episodes_gives_its_true_mean(line, slots, calls, tmp_path):
    episodes, layout = run_episodes(*random_policies(line), 50, slots=slots, hook=NOTE, scratch=tmp_path)
    assert summarise(episodes, False)["return_mean"] == 21
    assert [each.length for each in episodes] == [LONG if each.seed % 2 else SHORT for each in episodes]
    seen = sorted((step.episode, step.t, step.observation[0], step.terminated) for _, _, step in calls)
    assert seen == [
        (each.number, t, t + 1, t + 1 == each.length) for each in episodes for t in range(each.length)
    ]
    assert notes_on(episodes, layout, 1000) == []


def test_a_vector_env_with_fixed_slots_and_one_seed_gets_quotas_and_a_note():
    episodes, layout = run_episodes(
        *random_policies(f"env=batched env.target={ENVS}:TwoFixedSlots", slots=2), 50
    )
    assert summarise(episodes, False)["return_mean"] == 21
    assert "fixed quota" in notes_on(episodes, layout, 1000)[0]


def test_the_hook_gets_the_users_own_env_before_any_reset(calls, tmp_path):
    run_episodes(*random_policies(MIX), 4, hook=NOTE, scratch=tmp_path)
    assert len(calls) == 2 * (SHORT + LONG)
    for env, t, step in calls:
        assert type(env) is Mix and t == step.t + 1 == step.info["t"]
        assert step.action in (0, 1) and step.reward == 1 and step.truncated is False
        assert (env.context.worker_index, env.context.num_workers) == (0, 0)


def test_a_hooks_exception_names_the_episode_the_step_and_the_line(tmp_path):
    with pytest.raises(
        Failure, match=r"(?s)episode 1 at step 1:.*envs.py\", line \d+, in break_late"
    ) as caught:
        run_episodes(*random_policies(MIX), 4, hook=f"{ENVS}:break_late", scratch=tmp_path)
    assert "hooks.py" not in str(caught.value)
    with pytest.raises(ConfigError, match="two arguments"):
        run_episodes(*random_policies(MIX), 4, hook=f"{ENVS}:one_argument", scratch=tmp_path)


def test_an_episode_that_never_ends_is_capped_and_reported(calls, tmp_path):
    episodes, layout = run_episodes(
        *random_policies(f"{MIX} +env.kwargs.flaw=endless"), 2, max_steps=7, hook=NOTE, scratch=tmp_path
    )
    assert [(each.length, each.ending) for each in episodes] == [(7, "capped")] * 2
    assert [step.t for _, _, step in calls if step.truncated] == [6, 6]
    assert notes_on(episodes, layout, 7) == ["2 of 2 episodes were cut off at max_steps=7."]


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("raises", r"(?s)in episode 0:.*no such gear"),
        ("reward", "reward that is not finite in episode 0"),
        ("observation", "observation that is not finite in episode 0, before step 1"),
    ],
)
def test_a_faulty_env_fails_with_its_episode(flaw, message):
    with pytest.raises(Failure, match=message):
        run_episodes(*random_policies(f"{MIX} +env.kwargs.flaw={flaw}"), 2)


def test_an_env_with_one_task_for_all_slots_never_mixes_them():
    episodes, _ = run_episodes(*random_policies(TWO_PRIZES), 20, slots=4)
    tasks = summarise(episodes, False)["tasks"]
    assert {name: (each["episodes"], each["mean"]) for name, each in tasks.items()} == {
        "a": (10, 21),
        "b": (10, 63),
    }


def test_turns_reach_the_hook_and_the_summary_by_agent(calls, tmp_path):
    episodes, _ = run_episodes(
        *random_policies(f"env=multi_agent env.target={ENVS}:Turns"), 2, hook=NOTE, scratch=tmp_path
    )
    summary = summarise(episodes, True)
    assert {name: each["mean"] for name, each in summary["agents"].items()} == {"first": 3, "second": 2}
    assert summary["return_mean"] == 5
    assert [list(step.action) for _, _, step in calls[:3]] == [["first"], ["second"], ["first"]]
    assert calls[1][2].reward == {"first": 0, "second": 1}


def test_a_batched_env_is_found_out_and_given_wide_blocks():
    target = "rlops.envs.examples.red_blue:RedBlueTag"
    tasks = "tasks=round_robin +tasks.pool.slow.blue_speed=0 +tasks.pool.fast.blue_speed=1"
    episodes, layout = run_episodes(*random_policies(f"env=multi_agent env.target={target} {tasks}"), 24)
    assert layout.slots == 4
    assert all(each.returns["red"] == -each.returns["blue"] != 0 for each in episodes)
    fast = summarise(episodes, True)["tasks"]["fast"]["agents"]["red"]["mean"]
    assert fast == np.mean([each.returns["red"] for each in episodes[12:]])


def test_stochastic_actions_differ_from_greedy_ones_and_repeat():
    config, policy_set = random_policies(f"env.target={ENVS}:Noisy")
    greedy, sampled, again = (
        run_episodes(config, policy_set, 4, stochastic=each)[0] for each in (False, True, True)
    )
    assert sampled == again and all(
        one.total != other.total for one, other in zip(greedy, sampled, strict=True)
    )


def test_other_spaces_are_refused_showing_both():
    _, policy_set = random_policies(MIX)
    with pytest.raises(ConfigError, match=r"(?s)policy: .*Discrete\(2\).*env: .*Discrete\(3\)"):
        run_episodes(load("env.id=MountainCar-v0"), policy_set, 1)


def test_a_policy_that_observes_tasks_refuses_them_in_another_order():
    config, policy_set = random_policies("env=task_switching tasks.observe=true")
    turned = replace(config.tasks, pool=dict(reversed(config.tasks.pool.items())))
    with pytest.raises(ConfigError, match="observes the tasks"):
        run_episodes(replace(config, tasks=turned), policy_set, 2)


def test_a_video_holds_the_episode_and_changes_no_result(tmp_path):
    config, policy_set = random_policies("env.id=CartPole-v1")
    episodes, _ = run_episodes(config, policy_set, 3, videos=2, scratch=tmp_path)
    assert episodes == run_episodes(config, policy_set, 3)[0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["episode-0.gif", "episode-1.gif"]
    with Image.open(tmp_path / "episode-1.gif") as video:
        # A GIF merges frames that are alike.
        assert 3 < video.n_frames <= episodes[1].length + 1 and np.array(video.convert("RGB")).std() > 10
    with pytest.raises(ConfigError, match="gave no image"):
        run_episodes(*random_policies(MIX), 1, videos=1, scratch=tmp_path)
