"""Builds the configured env for some slots, and picks its adapter."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from rlops.config.examples import EXAMPLES
from rlops.config.schema import Config
from rlops.config.targets import load_target
from rlops.envs.batched import BatchedEnv, BatchedMultiAgentEnv
from rlops.envs.contract import LocalEnv
from rlops.envs.copies import CopiesEnv, Seat
from rlops.envs.model import Model, same_weights
from rlops.envs.native import NativeEnv
from rlops.envs.seeding import seed_globals
from rlops.envs.target import CONTEXT_NAMES, EnvContext, call_target, parameter_names
from rlops.envs.tasks import ENV_ID
from rlops.envs.vector import GymVectorEnv
from rlops.envs.worlds import GymWorld, World, old_api, world_class
from rlops.errors import Refusal


class WrongSlotCount(Refusal):
    found: int
    """The count that the env insists on."""


@dataclass(frozen=True)
class Share:
    """The slots that one process steps."""

    slots: int
    seed: int
    """Slot i of the whole job is built with `seed + i`."""
    first_slot: int = 0
    """Counted over the whole job."""
    first_vector_index: int = 0
    """Counted within the worker."""
    worker_index: int = 0
    """As in RLlib: 0 in the driver, from 1 in Ray workers."""
    num_workers: int = 0
    device: str = "cpu"


def build_env(config: Config, share: Share, model: Model | None = None) -> LocalEnv:
    """`model` is what the env's `model` argument gets: see `build_model`."""
    seed_globals(share.seed + share.first_slot)
    first = make_user_env(config, share, model, 0)
    pool = config.tasks.pool
    task_inputs = len(pool) if config.tasks.observe else 0
    # `gymnasium.make` has applied the limit already.
    limit = config.env.max_episode_steps if _target(config) else None
    env: LocalEnv
    if isinstance(first, BatchedEnv | BatchedMultiAgentEnv | VectorEnv):
        _require_batched(config, share, first)
        if isinstance(first, VectorEnv):
            env = GymVectorEnv(first, config.env.name == "multi_agent", pool, task_inputs, limit)
        else:
            env = NativeEnv(first, pool, task_inputs, limit)
    else:
        kind = _world_class(config, first)
        rest = (make_user_env(config, share, model, index) for index in range(1, share.slots))

        def by_id(env_id: str, key: str) -> World:
            return GymWorld(_make_by_id(key, env_id, {}, config.env.max_episode_steps, None))

        env = CopiesEnv([Seat(kind(each), pool, by_id) for each in (first, *rest)], task_inputs, limit)
    if env.multi_agent != (config.env.name == "multi_agent") and config.env.name != "task_switching":
        has, use = (
            ("several agents", "multi_agent") if env.multi_agent else ("one agent", "single or env=batched")
        )
        raise Refusal(f"env={config.env.name}: {type(first).__name__} has {has}. Use env={use}.")
    return env


def make_user_env(config: Config, share: Share, model: Model | None, index: int) -> Any:
    """The user's own object: that of slot `index` of the share, or a batched one for all of them."""
    env, target = config.env, _target(config)
    kwargs = copy.deepcopy(env.kwargs)
    if kwargs.get("num_envs", share.slots) != share.slots:
        raise _wrong_count("env.kwargs.num_envs is", kwargs["num_envs"], share.slots)
    if target is None:
        env_id = env.id or EXAMPLES[env.example or ""].id
        kwargs.pop("num_envs", None)
        slots = share.slots if env.name == "batched" else None
        extra = {} if model is None else {"model": model}
        return _make_by_id("env.id", env_id or "", kwargs | extra, env.max_episode_steps, slots)
    factory = load_target(target, "env.target")
    if model is not None and callable(factory) and "model" not in parameter_names(factory):
        raise Refusal(f"env.model.target is set, but {target} has no `model` argument. Add one, or unset it.")
    context = EnvContext(kwargs, share.worker_index, share.first_vector_index + index, share.num_workers)
    offers = {
        "num_envs": share.slots,
        "device": share.device,
        "seed": share.seed + share.first_slot + index,
        **dict.fromkeys(CONTEXT_NAMES, context),
        **({} if model is None else {"model": model}),
    }
    with same_weights(config.seed):
        return call_target(factory, "env", kwargs, offers)


def _target(config: Config) -> str | None:
    return config.env.target or (EXAMPLES[config.env.example].target if config.env.example else None)


def _make_by_id(key: str, env_id: str, kwargs: dict[str, Any], limit: int | None, slots: int | None) -> Any:
    if limit:
        kwargs["max_episode_steps"] = limit
    try:
        if slots is None:
            return gymnasium.make(env_id, disable_env_checker=True, **kwargs)
        return gymnasium.make_vec(env_id, num_envs=slots, **kwargs)
    except (gymnasium.error.Error, ImportError) as error:
        raise Refusal(f"{key}={env_id}: {error}") from None
    except TypeError as error:
        reason = str(error).partition(" was raised from")[0]
        raise Refusal(f"{key}={env_id} does not take these env.kwargs: {reason}.") from None


def _require_batched(config: Config, share: Share, env: Any) -> None:
    name = type(env).__name__
    if config.env.name == "single":
        raise Refusal(f"env=single: {name} steps many slots at once. Use env=batched.")
    if not hasattr(env, "num_envs"):
        raise Refusal(f"{name} has no num_envs. Take `num_envs` in its __init__, and call super().__init__.")
    if env.num_envs != share.slots:
        raise _wrong_count(f"{name} has", env.num_envs, share.slots)
    for task, params in config.tasks.pool.items():
        if ENV_ID in params:
            raise Refusal(f"tasks.pool.{task}.{ENV_ID}: a batched env cannot become another. Use env=single.")


def _wrong_count(subject: str, found: Any, slots: int) -> Refusal:
    refusal = WrongSlotCount(
        f"{subject} {found} slots, but parallel.envs_per_worker is {slots}. Let the env take its count "
        f"from a `num_envs` argument, or set parallel.envs_per_worker={found}."
    )
    refusal.found = found
    return refusal


def _world_class(config: Config, env: Any) -> type[World]:
    kind, name = world_class(env), type(env).__name__
    if kind is None:
        raise Refusal(
            f"env.target={_target(config)} made a {name}. Make a Gymnasium Env or VectorEnv, "
            "a PettingZoo env, "
            "an RLlib MultiAgentEnv or an rlops.BatchedEnv, with its spaces set."
        )
    if config.env.name == "batched":
        use = "multi_agent" if kind.multi_agent else "single"
        raise Refusal(
            f"env=batched: {name} is one env, not a batch. Use env={use}, or subclass rlops.BatchedEnv."
        )
    parameters = inspect.signature(env.reset).parameters.values()
    if not any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters):
        raise old_api(env, "reset() must take `seed`")
    return kind
