"""The typed config of a training job. conf/ holds the defaults and says what each key means.

A key added after a release needs a default here too, so that saved configs still open.
"""

from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import Field

from rlops.config.algos import AlgoConfig
from rlops.config.cluster import ClusterConfig
from rlops.config.types import Count, NonNegative, Positive, Real, Whole, section

Activation = Literal["tanh", "relu", "elu", "silu"]
Strategy = Literal["serial", "vector", "subprocess", "remote_envs", "workers", "auto"]


@section
class ModelConfig:
    target: str | None
    kwargs: dict[str, Any]
    host: Literal["worker", "shared"]
    max_wait_ms: NonNegative


@section
class EnvConfig:
    name: Literal["single", "batched", "multi_agent", "task_switching"]
    id: str | None
    target: str | None
    example: str | None
    kwargs: dict[str, Any]
    model: ModelConfig
    normalize_obs: bool
    max_episode_steps: Count | None


@section
class ParallelConfig:
    name: Strategy
    workers: Count | None
    envs_per_worker: Count | None
    threads: Count | None
    env_processes: Count | None
    cpus_per_env_process: Positive
    overlap: bool | Literal["auto"]
    budget_s: Positive


@section
class GpuConfig:
    name: Literal["none", "learner", "env", "all", "auto"]
    learner: NonNegative | Literal["auto"]
    policy: NonNegative | Literal["auto"]
    env: NonNegative | Literal["auto"]


@section
class PolicyConfig:
    name: Literal["mlp", "lstm", "cnn"]
    hidden: list[Count]
    activation: Activation
    target: str | None
    kwargs: dict[str, Any]
    # Set by policy=lstm alone.
    cell_size: Count | None = None
    max_seq_len: Count | None = None
    # Set by policy=cnn alone.
    filters: list[tuple[Count, Count, Count]] | None = None


@section
class NamedPolicyConfig:
    """One entry of `policies`. `network` overrides keys of the `policy` group."""

    agents: list[str] | None = None
    frozen: bool = False
    load: str | None = None
    load_policy: str | None = None
    network: dict[str, Any] = field(default_factory=dict)


@section
class TasksConfig:
    name: Literal["none", "round_robin", "weighted", "phases", "curriculum"]
    pool: dict[str, dict[str, Any]]
    observe: bool
    # Each of these is set by the schedules that read it.
    weights: dict[str, NonNegative] | None = None
    steps: Count | dict[str, Count] | None = None
    repeat: bool | None = None
    truncate: bool | None = None
    threshold: Real | dict[str, Real] | None = None
    window: Count | None = None


@section
class StopConfig:
    env_steps: Count | None
    return_mean: Real | None
    minutes: Positive | None


@section
class RunConfig:
    dir: str | None
    name: str | None
    log_every_s: NonNegative


@section
class TrackingConfig:
    uri: str | None
    experiment: str
    tags: dict[str, str]
    parent_run_id: str | None


@section
class CheckpointConfig:
    every_s: Positive | None
    keep: Count


@section
class EvaluationConfig:
    every_steps: Count | None
    episodes: Count


@section
class WatchdogConfig:
    stall_s: Positive | None
    max_restarts: Whole


@section
class Config:
    env: EnvConfig
    parallel: ParallelConfig
    gpu: GpuConfig
    algo: Annotated[AlgoConfig, Field(discriminator="name")]
    policy: PolicyConfig
    policies: dict[str, NamedPolicyConfig]
    tasks: TasksConfig
    cluster: ClusterConfig
    sampler: Literal["array", "rllib"]
    seed: Whole
    stop: StopConfig
    run: RunConfig
    tracking: TrackingConfig
    checkpoint: CheckpointConfig
    evaluation: EvaluationConfig
    watchdog: WatchdogConfig
    resume: str | None
    dry_run: bool
