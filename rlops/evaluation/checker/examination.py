"""Runs the checks in turn."""

import shlex
import time

import torch
from gymnasium.vector import VectorEnv

from rlops.config.schema import Config
from rlops.envs.contract import LocalEnv
from rlops.errors import Failure
from rlops.evaluation.checker.autoreset import AutoresetWatch
from rlops.evaluation.checker.play import Player, same
from rlops.evaluation.checker.report import Report
from rlops.evaluation.checker.seeding import check_seeding
from rlops.evaluation.checker.sharing import check_copies, check_slots
from rlops.evaluation.checker.speed import FEWEST_STEPS, Speed, measure_speed
from rlops.evaluation.checker.subject import Subject, find_subject
from rlops.evaluation.checker.values import inspect_frame
from rlops.plan.traits import counted

_WALK_STEPS, _WALK_S = 1000, 5.0
_RAW_SLOTS = 4


def examine(config: Config, args: list[str]) -> Report:
    report = Report()
    with torch.no_grad():
        try:
            subject = find_subject(config, args)
        except Failure as error:
            report.problem("build", str(error))
            return report
        report.facts["Env"] = f"{subject.name}, for env={subject.kind}"
        _run_checks(subject, args, report)
    return report


def _run_checks(subject: Subject, args: list[str], report: Report) -> None:
    tasks = list(subject.config.tasks.pool)
    for index, task in enumerate(tasks or [""]):
        with (
            report.catching(f"On the task {task}: " if task else ""),
            subject.built(subject.config.seed) as env,
        ):
            _describe(env, report)
            _walk(Player(env, list(range(env.slots)), index if task else None), subject, report)
    # An env that broke the walk would only break the later checks in the same way.
    if report.raised:
        return
    with report.catching():
        speed = measure_speed(subject)
        _suggest(subject, speed, args, report)
        steps = len(speed.timings)
        repeatable = check_seeding(subject, report, steps)
        if subject.slots > 1 and subject.batched:
            check_slots(subject, report, steps)
        elif subject.slots > 1:
            check_copies(subject, report, steps, repeatable)
        if len(tasks) > 1:
            _compare_tasks(subject, report, steps)


def _describe(env: LocalEnv, report: Report) -> None:
    lines = [f"{agent.name}: " * env.multi_agent + " ".join(str(agent).split()) for agent in env.agents]
    report.facts["Spaces"] = "\n        ".join(lines)


def _walk(player: Player, subject: Subject, report: Report) -> None:
    env, share = player.env, max(1, len(subject.config.tasks.pool))
    watch = AutoresetWatch(env, report) if isinstance(env.user_env(0), VectorEnv) else None
    on_task = "" if player.task is None else f" on the task {list(subject.config.tasks.pool)[player.task]}"
    deadline = time.monotonic() + _WALK_S / share
    player.start(subject.config.seed)
    steps = episodes = 0
    fresh = list(range(env.slots))
    while steps < FEWEST_STEPS or (steps < _WALK_STEPS and time.monotonic() < deadline):
        if fresh:
            inspect_frame(env, report, f"after a reset{on_task}", raw=[] if subject.batched else fresh)
        player.step()
        steps += 1
        # Looking at every slot of a wide batch would leave no time for long episodes.
        slots = [(steps * _RAW_SLOTS + each) % env.slots for each in range(min(env.slots, _RAW_SLOTS))]
        inspect_frame(env, report, f"at step {steps}{on_task}", raw=slots)
        fresh = player.reset()
        episodes += len(fresh)
    if watch:
        watch.conclude()
    if not episodes:
        report.notes.append(
            f"No episode ended in {counted(steps, 'step')}{on_task}, so resets went untried. If none ever "
            "ends, training shows no return: set env.max_episode_steps."
        )


def _compare_tasks(subject: Subject, report: Report, steps: int) -> None:
    seed, traces = subject.config.seed, []
    for task in range(len(subject.config.tasks.pool)):
        with subject.built(seed) as env:
            traces.append(Player(env, list(range(env.slots)), task).trace(seed, steps))
    if all(same(traces[0], other) for other in traces[1:]):
        report.notes.append(
            "All tasks gave the same observations and rewards under random play. See that set_task keeps "
            "its params, and that reset does not overwrite them."
        )
    if not env.tasks_per_slot:
        report.notes.append(
            "All slots of a worker share one task. For one per slot, give set_task a `slots` argument, "
            "in an env that does not reset in the step that ends."
        )


def _suggest(subject: Subject, speed: Speed, args: list[str], report: Report) -> None:
    settings, reason = speed.suggestion()
    report.facts["Speed"] = str(speed)
    report.facts["Use"] = f"{' '.join(settings)}: {reason}; parallel=auto measures the choices"
    chosen = any(arg.startswith("parallel=") for arg in args)
    report.command = shlex.join(
        ["python", "-m", "rlops.launch", *subject.missing, *args, *([] if chosen else settings)]
    )
