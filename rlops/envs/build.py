"""Builds the configured env and its network, and picks the env's adapter."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import gymnasium
import torch

from rlops.config.instantiation import TARGET, instantiate_nested
from rlops.config.schema import EXAMPLES, Config
from rlops.config.targets import load_target
from rlops.config.tree import leaves, setting
from rlops.envs.adapters import adapt_batched, slot_count
from rlops.envs.adapters.apis import EnvAdapter, GymAdapter, adapter_class, old_api
from rlops.envs.adapters.copies import CopiesEnv, EnvSlot
from rlops.envs.contract import LocalEnv
from rlops.envs.seeding import seed_globals
from rlops.envs.tasks import ENV_ID
from rlops.envs.wrappers import wrap_env, wrap_slots
from rlops.errors import ConfigError, Failure, did_you_mean, user_traceback

Model = Callable[..., Any]
"""An env's network, as the env gets it: tensors in, tensors out."""
_CONTEXT_NAMES = ("env_config", "config")


@dataclass(frozen=True)
class EnvShard:
    """The slots that one process steps: how many, where they are in the job, and their seed and device."""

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


class EnvContext(dict[str, Any]):
    """`env.kwargs` as an env's `env_config` argument gets them, with the attributes of RLlib's class."""

    def __init__(
        self, kwargs: Mapping[str, Any], worker_index: int, vector_index: int, num_workers: int
    ) -> None:
        super().__init__(kwargs)
        self.worker_index = worker_index
        self.vector_index = vector_index
        self.num_workers = num_workers
        self.remote = False
        self.recreated_worker = False


class WrongSlotCount(ConfigError):
    """The error for a batched env whose slot count is fixed, and differs from the plan's."""

    found: int
    """The env's own count."""


def build_env(config: Config, shard: EnvShard, model: Model | None = None) -> LocalEnv:
    """The shard's slots, behind the adapter for their kind. `model` comes from `build_model`."""
    seed_globals(shard.seed + shard.first_slot)
    first = wrap_env(config, make_user_env(config, shard, model, 0))
    pool = config.tasks.pool
    task_inputs = len(pool) if config.tasks.observe else 0
    # `gymnasium.make` has applied the limit already.
    limit = config.env.max_episode_steps if _target(config) else None
    env: LocalEnv
    if (count := slot_count(first)) is not None:
        _require_batched(config, shard, first, count)
        env = adapt_batched(first, config, task_inputs, limit)
    else:
        adapter = _require_adapter(config, first)
        rest = (
            wrap_env(config, make_user_env(config, shard, model, index)) for index in range(1, shard.slots)
        )

        def by_id(env_id: str, key: str) -> EnvAdapter:
            return GymAdapter(_make_by_id(key, env_id, {}, config.env.max_episode_steps, None))

        env = CopiesEnv([EnvSlot(adapter(each), pool, by_id) for each in (first, *rest)], task_inputs, limit)
    if env.multi_agent != (config.env.name == "multi_agent") and config.env.name != "task_switching":
        has = "several agents" if env.multi_agent else "one agent"
        use = "multi_agent" if env.multi_agent else "single or env=batched"
        raise ConfigError(f"env={config.env.name}: {type(first).__name__} has {has}. Use env={use}.")
    return wrap_slots(config, env)


def build_model(config: Config, device: str) -> Model | None:
    """The env's network on `device`, or None if it has none."""
    example = EXAMPLES.get(config.env.example or "")
    target = config.env.model.target or (example.model_target if example else None)
    if target is None:
        return None
    factory = load_target(target, "env.model.target")
    with same_weights(config.seed), torch.enable_grad():
        kwargs = instantiate_nested(config.env.model.kwargs, "env.model.kwargs")
        model = _call_target(factory, "env.model", kwargs, {"device": device, "seed": config.seed})
    if not callable(model):
        raise ConfigError(
            f"env.model.target={target} returned {type(model).__name__}. Return a torch module."
        )
    if isinstance(model, torch.nn.Module):
        model.to(device).eval().requires_grad_(False)
    return model


def make_user_env(config: Config, shard: EnvShard, model: Model | None, index: int) -> Any:
    """The user's own object: that of slot `index` of the shard, or a batched one for all of them."""
    env, target = config.env, _target(config)
    has_objects = any(TARGET in path for path, _ in leaves(env.kwargs))
    with same_weights(config.seed) if has_objects else nullcontext():
        kwargs = instantiate_nested(env.kwargs, "env.kwargs")
    if kwargs.get("num_envs", shard.slots) != shard.slots:
        raise _wrong_count("env.kwargs.num_envs is", kwargs["num_envs"], shard.slots)
    if target is None:
        env_id = env.id or EXAMPLES[env.example or ""].id
        kwargs.pop("num_envs", None)
        slots = shard.slots if env.name == "batched" else None
        extra = {} if model is None else {"model": model}
        return _make_by_id("env.id", env_id or "", kwargs | extra, env.max_episode_steps, slots)
    factory = load_target(target, "env.target")
    if model is not None and callable(factory) and "model" not in parameter_names(factory):
        raise ConfigError(
            f"env.model.target is set, but {target} has no `model` argument. Add one, or unset it."
        )
    context = EnvContext(kwargs, shard.worker_index, shard.first_vector_index + index, shard.num_workers)
    optional = {
        "num_envs": shard.slots,
        "device": shard.device,
        "seed": shard.seed + shard.first_slot + index,
        **dict.fromkeys(_CONTEXT_NAMES, context),
        **({} if model is None else {"model": model}),
    }
    with same_weights(config.seed):
        return _call_target(factory, "env", kwargs, optional)


@contextmanager
def same_weights(seed: int) -> Iterator[None]:
    """A network that is initialised at random in here comes out the same in every process."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def parameter_names(target: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(target).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def _call_target(target: Any, key: str, kwargs: Mapping[str, Any], optional: Mapping[str, Any]) -> Any:
    """`key` is the config section, such as `env`. Of `optional`, it gets only those that it names."""
    name = getattr(target, "__name__", repr(target))
    if not callable(target):
        raise ConfigError(
            f"{key}.target names an instance, {name}. Name its class, or a function that makes one."
        )
    signature, names = inspect.signature(target), parameter_names(target)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    arguments = {each: value for each, value in optional.items() if each in names}
    has_context = any(each in arguments and each not in kwargs for each in _CONTEXT_NAMES)
    for each, value in kwargs.items():
        if each in names or takes_any:
            arguments[each] = value
        elif not has_context:
            known = [known for known in names if known not in optional]
            remedy = did_you_mean(each, known) if known else "It takes none of its own."
            shown = setting(f"{key}.kwargs.{each}", value)
            raise ConfigError(f"{shown}: {name} has no such argument. {remedy}")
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


def _require_batched(config: Config, shard: EnvShard, env: Any, count: int) -> None:
    name = type(env).__name__
    if config.env.name == "single":
        raise ConfigError(f"env=single: {name} steps many slots at once. Use env=batched.")
    if count != shard.slots:
        raise _wrong_count(f"{name} has", count, shard.slots)
    for task, params in config.tasks.pool.items():
        if ENV_ID in params:
            raise ConfigError(
                f"tasks.pool.{task}.{ENV_ID}: a batched env cannot become another. Use env=single."
            )


def _wrong_count(what: str, found: Any, slots: int) -> ConfigError:
    error = WrongSlotCount(
        f"{what} {found} slots, but parallel.envs_per_worker is {slots}. Let the env take its count "
        f"from a `num_envs` argument, or set parallel.envs_per_worker={found}."
    )
    error.found = found
    return error


def _require_adapter(config: Config, env: Any) -> type[EnvAdapter]:
    adapter, name = adapter_class(env), type(env).__name__
    if adapter is None:
        raise ConfigError(
            f"env.target={_target(config)} made a {name}. Make a Gymnasium Env or VectorEnv, "
            "a PettingZoo env, an RLlib MultiAgentEnv or an rlops.BatchedEnv, with its spaces set."
        )
    if config.env.name == "batched":
        use = "multi_agent" if adapter.multi_agent else "single"
        raise ConfigError(
            f"env=batched: {name} is one env, not a batch. Use env={use}, or subclass rlops.BatchedEnv."
        )
    parameters = inspect.signature(env.reset).parameters.values()
    if not any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters):
        raise old_api(env, "reset() must take `seed`")
    return adapter
