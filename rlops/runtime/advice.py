"""Names where a run's time went, and what to try next."""

import shlex

from rlops.config.algos import OnPolicyConfig
from rlops.config.schema import Config
from rlops.plan.model import Plan
from rlops.plan.traits import has_model, is_batched, iteration_steps
from rlops.runs.folder import Result

_NAMES = {
    "env": "stepping the env",
    "inference": "choosing actions",
    "learning": "learning",
    "other": "recording steps",
    "waiting": "waiting for workers",
}


def bottleneck(config: Config, plan: Plan, shares: dict[str, float]) -> str:
    """`shares` are fractions of the wall clock."""
    if not shares:
        return (
            "Bottleneck: RLlib's stock runner is not timed. Try sampler=array, which is several times faster."
        )
    part = max(shares, key=lambda each: shares[each])
    return f"Bottleneck: {_NAMES[part]}, {shares[part]:.0%} of the time. Try {_remedy(config, plan, part)}."


def _remedy(config: Config, plan: Plan, part: str) -> str:
    algo = config.algo
    if part == "env":
        if has_model(config) and not plan.env_gpu:
            return "gpu=env, or more parallel.workers"
        if plan.remote_workers or plan.env_processes:
            return "more cores or nodes, or parallel=auto"
        return "parallel=workers" + (
            "" if is_batched(config) else ", or parallel=subprocess if the env mostly waits"
        )
    if part == "learning":
        if not isinstance(algo, OnPolicyConfig):
            return (
                f"algo.training_intensity={algo.training_intensity / 2:g}, or gpu=learner for a large network"
            )
        larger = f"algo.minibatch_size={min(algo.minibatch_size * 2, algo.train_batch_size)}"
        first = larger if algo.minibatch_size < algo.train_batch_size else "a lower algo.num_epochs"
        return (
            f"{first}, {'' if plan.overlap else 'parallel.overlap=true, '}or gpu=learner for a large network"
        )
    if part == "waiting":
        key, steps = iteration_steps(config)
        return f"{key}={2 * steps}, or fewer parallel.workers"
    wider = f"parallel.envs_per_worker={plan.envs_per_worker * 4}"
    return f"parallel=vector {wider}" if plan.strategy == "serial" else wider


def next_steps(run: str, result: Result) -> str:
    further = f" stop.env_steps={2 * result.env_steps} stop.return_mean=null stop.minutes=null"
    return (
        f"  Evaluate: python -m rlops.evaluate {shlex.quote(f'run={run}')}\n"
        f"  Continue: python -m rlops.launch {shlex.quote(f'resume={run}')}"
        f"{further if result.status == 'finished' else ''}"
    )
