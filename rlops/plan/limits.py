"""Refuse counts that cannot fit in memory, before anything is allocated for them."""

from rlops.config.policies import networks
from rlops.config.schema import Config
from rlops.errors import ConfigError
from rlops.plan.model import Capacity, Plan
from rlops.plan.traits import counted, is_batched, iteration_steps, least_weights

MAX_PROCESSES = 20_000
MAX_LOCAL_PROCESSES = 1024
MAX_EPISODES = 1_000_000
_MOST_LAYERS = 1000

# Each is well under what was ever seen, so a plan that could run is never refused.
_BYTES_PER_ACTOR = 100e6
_BYTES_PER_CHILD = 10e6
_BYTES_PER_STEP = 20
_BYTES_PER_WEIGHT = 16


def check_counts(config: Config) -> None:
    parallel = config.parallel
    key, steps = iteration_steps(config)
    limits = {
        "parallel.workers": (parallel.workers, 4096),
        "parallel.envs_per_worker": (parallel.envs_per_worker, 2**22 if is_batched(config) else 2**16),
        "parallel.env_processes": (parallel.env_processes, 4096),
        "parallel.threads": (parallel.threads, 1024),
        "parallel.cpus_per_env_process": (parallel.cpus_per_env_process, 1024),
        "algo.num_learners": (config.algo.num_learners, 1024),
        "algo.train_batch_size": (config.algo.train_batch_size, 10**8),
        key: (steps, 10**8),
        "algo.replay_capacity": (config.algo.replay_rows, 10**9),
        "evaluation.episodes": (config.evaluation.episodes, MAX_EPISODES),
        "tasks.window": (config.tasks.window, MAX_EPISODES),
        **{f"{name}.max_seq_len": (each.max_seq_len, 10**5) for name, each in networks(config).items()},
    }
    for name, (value, limit) in limits.items():
        if value is not None and value > limit:
            raise ConfigError(f"{name}={value} is more than memory can hold. The limit is {limit:,}.")
    if (replayed := steps * config.algo.replayed_per_step) > 10**8:
        raise ConfigError(
            f"algo.training_intensity={config.algo.replayed_per_step:g} x {key}={steps} is {replayed:,.0f} "
            f"replayed rows in an iteration. The limit is {10**8:,}."
        )
    for name, network in networks(config).items():
        if len(network.hidden) + len(network.filters or ()) > _MOST_LAYERS:
            raise ConfigError(f"{name}.hidden makes more than {_MOST_LAYERS:,} layers, which is the limit.")
        if least_weights(network) > 2 * 10**9:
            raise ConfigError(
                f"{name}.hidden and the other widths make over 2 billion weights. Make them smaller."
            )
    if (parallel.workers or 1) * (parallel.env_processes or 1) > MAX_PROCESSES:
        raise ConfigError(
            f"parallel.workers x parallel.env_processes is over the limit of {MAX_PROCESSES:,}."
        )


def check_memory(config: Config, plan: Plan, capacity: Capacity, one_machine: bool) -> None:
    children = plan.workers * plan.env_processes if plan.strategy == "subprocess" else 0
    processes = len(plan.bundles) + children
    if one_machine and processes > MAX_LOCAL_PROCESSES:
        raise ConfigError(
            f"The plan has {processes:,} processes, and the limit on one machine is {MAX_LOCAL_PROCESSES:,}. "
            "Lower parallel.workers or parallel.env_processes."
        )
    memories = [node.memory for node in capacity.nodes if node.memory]
    if capacity.elastic or len(memories) < len(capacity.nodes):
        return
    needs = {
        f"{counted(processes, 'process')} (parallel.workers, parallel.env_processes)": (
            len(plan.bundles) * _BYTES_PER_ACTOR + children * _BYTES_PER_CHILD
        ),
        iteration_steps(config)[0]: plan.steps_per_iteration * _BYTES_PER_STEP,
        "policy.hidden": max(map(least_weights, networks(config).values())) * _BYTES_PER_WEIGHT,
    }
    if rows := config.algo.replay_rows:
        needs["algo.replay_capacity"] = min(rows, config.stop.env_steps or rows) * _BYTES_PER_STEP
        replayed = plan.steps_per_iteration * config.algo.replayed_per_step
        needs["algo.training_intensity"] = replayed * _BYTES_PER_STEP
    if length := max(network.max_seq_len or 0 for network in networks(config).values()):
        # Each slot gives at least one sequence, padded to this length.
        needs["policy.max_seq_len"] = plan.slots * length * _BYTES_PER_STEP
    if (need := sum(needs.values())) > sum(memories):
        raise ConfigError(
            f"The plan needs at least {need / 1e9:.1f} GB of memory, and there is "
            f"{sum(memories) / 1e9:.1f} GB. "
            f"Most of it is for {max(needs, key=needs.__getitem__)}: lower that."
        )
