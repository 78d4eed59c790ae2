import pytest

import rlops
from rlops.errors import ConfigError
from tests.evaluation.envs import Script, Turns
from tests.evaluation.support import ENVS, random_policies, run_episodes, save_run


def test_agents_who_share_a_policy_have_their_own_memory(calls, tmp_path):
    config, policy_set = random_policies(
        f"env=multi_agent env.target={ENVS}:Turns policy=lstm +policies.both.agents=[*]"
    )
    run_episodes(config, policy_set, 1, hook=f"{ENVS}:note", scratch=tmp_path)
    policy, env, moves = rlops.load_policy(save_run(tmp_path / "run", config, policy_set)), Turns(), []
    env.reset()
    for _ in range(5):
        moves.append(policy({env.agent_selection: env.observe(env.agent_selection)}))
        env.step(*moves[-1].values())
    assert moves == [step.action for _, _, step in calls]
    assert policy({"third": env.observe("first")}).keys() == {"third"}


def test_an_agent_that_no_pattern_matches_is_refused(tmp_path):
    run, env = save_run(tmp_path, *random_policies(f"env=multi_agent env.target={ENVS}:Turns")), Turns()
    env.reset()
    with pytest.raises(ValueError, match="The run has first, second"):
        rlops.load_policy(run)({"third": env.observe("first")})


def test_checkpoints_are_chosen_and_sampling_is_seeded(tmp_path):
    def actions(*args, **kwargs):
        policy = rlops.load_policy(tmp_path, *args, **kwargs)
        return [policy.act(Script("continuous").show(t)[0]).tolist() for t in range(3)]

    for step, score in ((100, 9), (200, 1)):
        save_run(
            tmp_path,
            *random_policies(f"env.target={ENVS}:Script +env.kwargs.kind=continuous seed={step}"),
            step,
            score,
        )
    assert actions("best") == actions(100) != actions() == actions(200)
    assert (
        actions(stochastic=True, seed=0)
        == actions(stochastic=True, seed=0)
        != actions(stochastic=True, seed=1)
    )
    with pytest.raises(ConfigError, match="100, 200"):
        actions(150)


def test_a_run_whose_connector_changed_its_observations_is_refused(tmp_path):
    save_run(tmp_path, *random_policies("sampler=rllib +algo.rllib.env_to_module_connector=my_pkg:stack"))
    with pytest.raises(ConfigError, match="env_to_module_connector"):
        rlops.load_policy(tmp_path)
