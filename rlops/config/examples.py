"""What is known of each built-in example without importing it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Example:
    id: str | None = None
    target: str | None = None
    model_target: str | None = None
    batched: bool = False
    return_mean: float | None = None
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)


# Saved configs hold these names, never the targets, so the classes are free to move.
EXAMPLES = {
    "cartpole": Example(id="CartPole-v1", return_mean=450),
    "world_model": Example(
        target="rlops.envs.examples.world_model:CartPoleWorldModel",
        model_target="rlops.envs.examples.world_model:fitted_dynamics",
        batched=True,
        return_mean=450,
    ),
    "red_blue": Example(target="rlops.envs.examples.red_blue:RedBlueTag", batched=True),
    "chain": Example(
        target="rlops.envs.examples.chain:ChainWalk",
        tasks={"small_prize": {"prize": 1.0}, "big_prize": {"prize": 2.0}},
    ),
}
