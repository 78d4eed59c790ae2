"""The env's own network."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rlops.config.examples import EXAMPLES
from rlops.config.schema import Config, EnvConfig
from rlops.config.targets import load_target
from rlops.envs.target import call_target
from rlops.errors import Refusal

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
        raise Refusal(f"env.model.target={target} returned {type(model).__name__}. Return a torch module.")
    if isinstance(model, torch.nn.Module):
        model.to(device).eval().requires_grad_(False)
    return model
