"""Builds the configured env and its network, and picks the env's adapter."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv

from rlops.config.schema import EXAMPLES, Config, EnvConfig
from rlops.config.targets import load_target
from rlops.envs.adapters.apis import EnvAdapter, GymAdapter, adapter_class, old_api
from rlops.envs.adapters.arrays import NativeEnv
from rlops.envs.adapters.copies import CopiesEnv, EnvSlot
from rlops.envs.adapters.gym_vector import GymVectorEnv
from rlops.envs.batched import BatchedEnv, BatchedMultiAgentEnv
from rlops.envs.contract import LocalEnv
from rlops.envs.seeding import seed_globals
from rlops.envs.tasks import ENV_ID
from rlops.errors import ConfigError, Failure, did_you_mean, user_traceback

CONTEXT_NAMES = ("env_config", "config")


class EnvContext(dict[str, Any]):
    """The kwargs, with the attributes that RLlib's EnvContext has."""

    def __init__(
        self, kwargs: Mapping[str, Any], worker_index: int, vector_index: int, num_workers: int
    ) -> None:
        super().__init__(kwargs)
        self.worker_index = worker_index
        self.vector_index = vector_index
        self.num_workers = num_workers
        self.remote = False
        self.recreated_worker = False


def parameter_names(target: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(target).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def call_target(target: Any, key: str, kwargs: Mapping[str, Any], offers: Mapping[str, Any]) -> Any:
    """`key` is the config section, such as `env`. Of `offers`, it gets only those that it names."""
    name = getattr(target, "__name__", repr(target))
    if not callable(target):
        raise ConfigError(
            f"{key}.target names an instance, {name}. Name its class, or a function that makes one."
        )
    signature, names = inspect.signature(target), parameter_names(target)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    arguments = {each: value for each, value in offers.items() if each in names}
    has_context = any(each in arguments and each not in kwargs for each in CONTEXT_NAMES)
    for each, value in kwargs.items():
        if each in names or takes_any:
            arguments[each] = value
        elif not has_context:
            known = [known for known in names if known not in offers]
            remedy = did_you_mean(each, known) if known else "It takes none of its own."
            raise ConfigError(f"{key}.kwargs.{each}={value!r}: {name} has no such argument. {remedy}")
    for each in names:
        if each not in arguments and signature.parameters[each].default is inspect.Parameter.empty:
            remedy = "env.model.target" if each == "model" else f"+{key}.kwargs.{each}"
            raise ConfigError(f"{name} needs the argument {each}. Set {remedy}.")
    try:
        return target(**arguments)
    except (ConfigError, Failure):
        raise
    except Exception as error:
        raise Failure(f"{name} raised while it was built:\n{user_traceback(error)}") from error


Model = Callable[..., Any]


def model_target(env: EnvConfig) -> str | None:
    return env.model.target or (EXAMPLES[env.example].model_target if env.example else None)


@contextmanager
def same_weights(seed: int) -> Iterator[None]:
    """A network that is initialised at random in here comes out the same in every process."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def build_model(config: Config, device: str) -> Model | None:
    target = model_target(config.env)
    if target is None:
        return None
    factory = load_target(target, "env.model.target")
    with same_weights(config.seed), torch.enable_grad():
        kwargs = copy.deepcopy(config.env.model.kwargs)
        model = call_target(factory, "env.model", kwargs, {"device": device, "seed": config.seed})
    if not callable(model):
        raise ConfigError(
            f"env.model.target={target} returned {type(model).__name__}. Return a torch module."
        )
    if isinstance(model, torch.nn.Module):
        model.to(device).eval().requires_grad_(False)
    return model


class WrongSlotCount(ConfigError):
    found: int
    """The count that the env insists on."""


@dataclass(frozen=True)
class EnvShard:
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


def build_env(config: Config, share: EnvShard, model: Model | None = None) -> LocalEnv:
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

        def by_id(env_id: str, key: str) -> EnvAdapter:
            return GymAdapter(_make_by_id(key, env_id, {}, config.env.max_episode_steps, None))

        env = CopiesEnv([EnvSlot(kind(each), pool, by_id) for each in (first, *rest)], task_inputs, limit)
    if env.multi_agent != (config.env.name == "multi_agent") and config.env.name != "task_switching":
        has, use = (
            ("several agents", "multi_agent") if env.multi_agent else ("one agent", "single or env=batched")
        )
        raise ConfigError(f"env={config.env.name}: {type(first).__name__} has {has}. Use env={use}.")
    return env


def make_user_env(config: Config, share: EnvShard, model: Model | None, index: int) -> Any:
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
        raise ConfigError(
            f"env.model.target is set, but {target} has no `model` argument. Add one, or unset it."
        )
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
        raise ConfigError(f"{key}={env_id}: {error}") from None
    except TypeError as error:
        reason = str(error).partition(" was raised from")[0]
        raise ConfigError(f"{key}={env_id} does not take these env.kwargs: {reason}.") from None


def _require_batched(config: Config, share: EnvShard, env: Any) -> None:
    name = type(env).__name__
    if config.env.name == "single":
        raise ConfigError(f"env=single: {name} steps many slots at once. Use env=batched.")
    if not hasattr(env, "num_envs"):
        raise ConfigError(
            f"{name} has no num_envs. Take `num_envs` in its __init__, and call super().__init__."
        )
    if env.num_envs != share.slots:
        raise _wrong_count(f"{name} has", env.num_envs, share.slots)
    for task, params in config.tasks.pool.items():
        if ENV_ID in params:
            raise ConfigError(
                f"tasks.pool.{task}.{ENV_ID}: a batched env cannot become another. Use env=single."
            )


def _wrong_count(subject: str, found: Any, slots: int) -> ConfigError:
    refusal = WrongSlotCount(
        f"{subject} {found} slots, but parallel.envs_per_worker is {slots}. Let the env take its count "
        f"from a `num_envs` argument, or set parallel.envs_per_worker={found}."
    )
    refusal.found = found
    return refusal


def _world_class(config: Config, env: Any) -> type[EnvAdapter]:
    kind, name = adapter_class(env), type(env).__name__
    if kind is None:
        raise ConfigError(
            f"env.target={_target(config)} made a {name}. Make a Gymnasium Env or VectorEnv, "
            "a PettingZoo env, "
            "an RLlib MultiAgentEnv or an rlops.BatchedEnv, with its spaces set."
        )
    if config.env.name == "batched":
        use = "multi_agent" if kind.multi_agent else "single"
        raise ConfigError(
            f"env=batched: {name} is one env, not a batch. Use env={use}, or subclass rlops.BatchedEnv."
        )
    parameters = inspect.signature(env.reset).parameters.values()
    if not any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters):
        raise old_api(env, "reset() must take `seed`")
    return kind
