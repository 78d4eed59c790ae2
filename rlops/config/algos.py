"""The keys of the `algo` group. conf/algo/ holds their defaults and meanings."""

from typing import Any, Literal

from rlops.config.types import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveFraction,
    PositiveSchedule,
    Schedule,
    Whole,
    section,
)


@section
class _AlgoConfig:
    train_batch_size: Count
    gamma: Fraction
    grad_clip: Positive | None
    reward_scale: Positive
    num_learners: Whole
    rllib: dict[str, Any]


@section
class _OnPolicyConfig(_AlgoConfig):
    lr: PositiveSchedule
    minibatch_size: Count
    num_epochs: Count
    clip_param: Positive
    entropy_coeff: Schedule
    vf_loss_coeff: NonNegative


@section
class PPOConfig(_OnPolicyConfig):
    name: Literal["ppo"]
    lambda_: Fraction
    vf_clip_param: Positive | None
    kl_coeff: NonNegative
    kl_target: Positive


@section
class APPOConfig(_OnPolicyConfig):
    name: Literal["appo"]


@section
class _ReplayConfig(_AlgoConfig):
    steps_per_round: Count
    training_intensity: Positive
    replay_capacity: Count
    num_steps_sampled_before_learning_starts: Whole
    n_step: Count
    tau: PositiveFraction
    target_network_update_freq: Whole


@section
class DQNConfig(_ReplayConfig):
    name: Literal["dqn"]
    lr: PositiveSchedule
    epsilon: Schedule
    double_q: bool
    dueling: bool


@section
class SACConfig(_ReplayConfig):
    name: Literal["sac"]
    lr: PositiveSchedule
    initial_alpha: Positive
    twin_q: bool


OnPolicyConfig = PPOConfig | APPOConfig
ReplayConfig = DQNConfig | SACConfig
AlgoConfig = PPOConfig | APPOConfig | DQNConfig | SACConfig
