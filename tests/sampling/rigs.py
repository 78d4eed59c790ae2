"""A sampler on a real env adapter, with a policy whose actions and values are plain functions."""

import torch

from rlops.config.loading import load_config
from rlops.envs.build import EnvShard, build_env
from rlops.sampling.distributions import Categorical
from rlops.sampling.policy import Policy
from rlops.sampling.sampler import Sampler

SEED = 40


def zoo(name):
    return f"env.target=tests.envs.zoo:{name}"


def env_of(*args, slots=3, **shard):
    return build_env(load_config(list(args)), EnvShard(slots, SEED, **shard))


class Rule:
    """Takes action 1 where the observation sums to an odd number. With memory, it sums first columns."""

    def __init__(self, memory=False):
        self.initial_state = torch.zeros(1) if memory else None

    def outputs(self, obs, state):
        odd = (obs.sum(dim=1).floor() % 2).float()
        return torch.stack([-odd, odd - 1], dim=1) * 1e3, None if state is None else state + obs[:, :1] + 1

    def values(self, obs, state):
        return obs[..., -2:].sum(dim=-1).sin() + (0 if state is None else state[:, 0].cos())

    def move_to(self, device):
        pass


def rule_policy(memory=False):
    return Policy(Rule(memory), Categorical(2))


def sampler_of(env, assignment=None, memory=False, **options):
    assignment = assignment or {agent.name: agent.name for agent in env.agents}
    return Sampler(
        env, {name: rule_policy(memory) for name in assignment.values()}, assignment, SEED, **options
    )


def rows_of(transitions):
    """(obs, action, reward, next obs, terminated) per row, as plain values."""
    rows = transitions.rows
    following = transitions.following("obs", torch.arange(len(transitions.last)))
    columns = (rows["obs"], rows["actions"], rows["rewards"], following, rows["terminateds"])
    return list(zip(*(each.tolist() for each in columns), strict=True))
