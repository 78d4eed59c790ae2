"""The env checker. It tries a user's env through training's own adapters, and says what is wrong with it."""

import shlex
import statistics
import time

import numpy as np
import torch

from rlops.autotune.advice import suggest_strategy
from rlops.config.policies import map_agents, network_of
from rlops.config.schema import Config
from rlops.envs import messages
from rlops.envs.contract import AgentSpec, LocalEnv
from rlops.envs.global_state import require_declared_state
from rlops.envs.isolation import SecondStart, no_arguments
from rlops.envs.messages import capture_env_metrics
from rlops.envs.row_parts import parts_of_row, require_image
from rlops.errors import ConfigError, Failure
from rlops.evaluation.checker.harness import CheckReport, EnvUnderTest, identify_env
from rlops.evaluation.checker.traces import check_copies, check_seeding, check_slots, check_tasks
from rlops.evaluation.checker.values import inspect_frame
from rlops.plan.traits import counted
from rlops.runs.commands import program
from rlops.sampling.random_play import RandomRunner

_FEWEST_STEPS = 8
_INSPECTED_STEPS, _INSPECTION_S = 1000, 5.0
_TIMED_STEPS, _TIMING_S = 100, 1.0
_RAW_SLOTS = 4


def check_env(config: Config, args: list[str]) -> CheckReport:
    """`args` are the overrides that `config` came from. The report's training command repeats them."""
    with torch.no_grad(), no_arguments(), capture_env_metrics(closing=True):
        try:
            target = identify_env(config, args)
        except Failure as error:
            return CheckReport(problems={"build": str(error)})
        while True:
            report = CheckReport({"Env": f"{target.name}, for env={target.kind}"})
            _run_checks(target, args, report)
            # As in training, an env that turns out to need something is built again with it.
            if report.error is None or (needs := target.needs.after(report.error)) is None:
                break
            target.needs = needs
    said = messages.take()
    report.notes += said.notes if said else []
    return report


def _run_checks(target: EnvUnderTest, args: list[str], report: CheckReport) -> None:
    tasks = list(target.config.tasks.pool)
    with report.catching(), target.build(target.config.seed) as env:
        lines = [f"{agent.name}: " * env.multi_agent + " ".join(str(agent).split()) for agent in env.agents]
        report.facts["Spaces"] = "\n        ".join(dict.fromkeys(lines))
        _require_trainable(target.config, env)
        for index, task in enumerate(tasks or [""]):
            with report.catching(f"On the task {task}: " if task else ""):
                _inspect_steps(target, env, index if task else None, report)
        if not report.error:
            steps = _time_steps(target, env, args, report)
    # An env that has raised would only raise again in the later checks.
    if report.error:
        return
    with report.catching():
        try:
            _compare_traces(target, report, steps)
        except SecondStart:
            report.notes.append(
                "The env cannot be built twice in one process, so its seeding and shared state went untried. "
                "Training needs no second one."
            )


def _compare_traces(target: EnvUnderTest, report: CheckReport, steps: int) -> None:
    repeatable = check_seeding(target, report, steps)
    if target.slots > 1 and target.batched:
        check_slots(target, report, steps)
    elif target.slots > 1:
        check_copies(target, report, steps, repeatable)
    if len(target.config.tasks.pool) > 1:
        check_tasks(target, report, steps)


def _require_trainable(config: Config, env: LocalEnv) -> None:
    """What a launch refuses once it knows the spaces."""
    agents = {agent.name: agent for agent in env.agents}
    first_of_policy: dict[str, AgentSpec] = {}
    for name, policy in map_agents(config, list(agents)).items():
        agent, network, stacked = agents[name], network_of(config, policy), config.env.frame_stack > 1
        if not (first := first_of_policy.setdefault(policy, agent)).fits(agent):
            raise ConfigError(f"The policy {policy} is for {first.name} and {name}, whose spaces differ.")
        config.algo.model_config(agent, network)
        parts = parts_of_row(agent, network, stacked, scales=True)
        if network.filters and not any(part["image"] for part in parts):
            require_image(agent, stacked)


def _inspect_steps(target: EnvUnderTest, env: LocalEnv, task: int | None, report: CheckReport) -> None:
    pool, runner = list(target.config.tasks.pool), RandomRunner(env, task)
    on_task = "" if task is None else f" on the task {pool[task]}"
    deadline = time.monotonic() + _INSPECTION_S / max(1, len(pool))

    def inspect_start(slots: np.ndarray) -> None:
        inspect_frame(env, report, f"after a reset{on_task}", raw=[] if target.batched else slots.tolist())

    def reset(slots: np.ndarray) -> None:
        runner.reset(slots)
        inspect_start(slots)

    runner.restart(target.config.seed)
    inspect_start(np.arange(env.slots))
    require_declared_state(env)
    any_ended = False
    for count, step in enumerate(runner.steps(_INSPECTED_STEPS, reset), 1):
        # Inspecting every slot of a wide batch would leave no time for long episodes.
        slots = [(count * _RAW_SLOTS + each) % env.slots for each in range(min(env.slots, _RAW_SLOTS))]
        inspect_frame(env, report, f"at step {count}{on_task}", raw=slots)
        any_ended |= bool(step.finished.any())
        if count >= _FEWEST_STEPS and time.monotonic() >= deadline:
            break
    if not any_ended:
        report.notes.append(
            f"No episode ended in {counted(count, 'step')}{on_task}, so resets went untried. If none ever "
            "ends, training shows no return: set env.max_episode_steps."
        )


def _time_steps(target: EnvUnderTest, env: LocalEnv, args: list[str], report: CheckReport) -> int:
    """Report the env's speed, and the parallelism for it. Returns how many steps a check can afford."""
    elapsed = [0.0]
    runner = RandomRunner(env, target.first_task)
    runner.restart(target.config.seed)
    started = time.process_time()
    for count, _ in enumerate(runner.steps(_TIMED_STEPS), 1):
        elapsed.append(runner.stepper.env_seconds)
        if count >= _FEWEST_STEPS and elapsed[-1] >= _TIMING_S:
            break
    cpu_s = time.process_time() - started - runner.stepper.inference_seconds
    step_s, slots = statistics.median(np.diff(elapsed).tolist()), target.slots
    report.facts["Speed"] = (
        f"a step of {slots} slots takes {step_s * 1000:.3g} ms: "
        f"{step_s / slots * 1000:.3g} ms per slot, {slots / step_s:,.0f} steps/s"
    )
    settings, reason = suggest_strategy(slots, target.batched, step_s, step_s * cpu_s / elapsed[-1])
    report.facts["Use"] = f"{' '.join(settings)}: {reason}; parallel=auto measures the choices"
    chosen = any(arg.startswith("parallel=") for arg in args)
    arguments = shlex.join([*target.missing, *args, *([] if chosen else settings)])
    report.command = f"{program()} launch {arguments}"
    return count
