"""The compare command's work: several runs on the same episodes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from rlops.config.schema import Config
from rlops.config.stored import load_saved_config
from rlops.envs.contract import AgentSpec
from rlops.errors import ConfigError
from rlops.evaluation import terminal
from rlops.evaluation.crew import open_crew
from rlops.evaluation.grouping import group_runs
from rlops.evaluation.options import CompareOptions, given
from rlops.evaluation.output import Output, confirmed_run_id, params_of, tracked
from rlops.evaluation.player import Episode, Setup
from rlops.evaluation.plots import plot_comparison
from rlops.evaluation.scoring import blocks_for, how_played, tasks_to_play
from rlops.evaluation.statistics import describe, improvement
from rlops.evaluation.subject import Subject, env_name
from rlops.evaluation.summary import episode_row, notes_on, summarise, write_csv
from rlops.models.assignment import require_fit
from rlops.models.policy_set import PolicySet, read_policy_set
from rlops.runs.folder import RunFolder, write_json

FORMAT_VERSION = 1
_FEW_RUNS = 3


@dataclass(frozen=True)
class Played:
    subject: Subject
    episodes: list[Episode]
    multi_agent: bool


def compare(
    options: CompareOptions, overrides: Sequence[str], subjects: Sequence[Subject], output: Output
) -> None:
    first = subjects[0]
    tasks = tasks_to_play(options, first.config)
    policy_sets = [read_policy_set(each.checkpoint.path, each.config) for each in subjects]
    _require_same_spaces(subjects, policy_sets)
    setups = [
        Setup(
            _in_env_of(first.config, each.config),
            options.episodes,
            options.slots,
            options.stochastic,
            options.max_steps,
        )
        for each in subjects
    ]
    groups = group_runs([load_saved_config(each.folder.config, needs=()) for each in subjects])
    notes = _caveats(subjects, setups, groups)
    title = f"{len(subjects)} runs on {env_name(first.config)}"
    name = given(overrides, "run.name") or f"compare {title}"
    tracking = replace(first.tracking, parent_run_id=given(overrides, "tracking.parent_run_id"))
    tags = {
        "rlops.kind": "comparison",
        "rlops.training_runs": " ".join(each.run_id or each.run for each in subjects),
    }
    with open_crew(min(options.workers, options.episodes), options.threads) as crew:
        layout = crew.open(setups[0], policy_sets[0])
        blocks = blocks_for(options, layout, tasks)
        print(f"Comparing {title}: {how_played(options)} each.", flush=True)
        with tracked(output, tracking, name, params_of(options, overrides), tags) as tracker:
            played: list[Played] = []
            with terminal.progress(options.episodes * len(subjects)) as advance:
                for subject, setup, policy_set in zip(subjects, setups, policy_sets, strict=True):
                    if played:
                        crew.open(setup, policy_set)
                    played.append(Played(subject, crew.play(blocks, advance), policy_set.multi_agent))
            notes += notes_on(
                [episode for each in played for episode in each.episodes], layout, options.max_steps
            )
            members = {group: [played[index] for index in indices] for group, indices in groups.items()}
            summary = {
                "format_version": FORMAT_VERSION,
                **_summarise(members),
                "seed": options.seed,
                "notes": notes,
            }
            _print(summary)
            _write(output, f"{title}: {how_played(options)} each", members, summary)
            scores = {
                f"return_{kind}/{each['name']}": each[kind]
                for each in summary["groups"]
                for kind in ("mean", "iqm")
            }
            tracker.log_metrics(scores, 0)
            write_json(
                output.scratch / "summary.json", summary | {"mlflow_run_id": confirmed_run_id(tracker)}
            )


def _in_env_of(first: Config, own: Config) -> Config:
    """The first run's env and width of blocks. The seed stays, since a random env network depends on it."""
    env = replace(first.env, normalize_obs=own.env.normalize_obs)
    env = replace(
        env, model=replace(env.model, host=own.env.model.host, max_wait_ms=own.env.model.max_wait_ms)
    )
    tasks = replace(first.tasks, observe=own.tasks.observe)
    return replace(own, env=env, tasks=tasks, parallel=first.parallel)


def _require_same_spaces(subjects: Sequence[Subject], policy_sets: Sequence[PolicySet]) -> None:
    """Before any is played. The first is then held against the env itself."""
    specs = {
        agent: policy_sets[0].policies[name].spec.agent for agent, name in policy_sets[0].assignment.items()
    }
    for subject, policy_set in zip(subjects, policy_sets, strict=True):
        task_inputs = next(iter(policy_set.policies.values())).spec.agent.task_inputs
        agents = [
            AgentSpec(name, each.observation.space, each.action.space, task_inputs)
            for name, each in specs.items()
        ]
        try:
            require_fit(policy_set, agents)
        except ConfigError as refusal:
            raise ConfigError(
                f"{subject.run} cannot play in the env of {subjects[0].run}. {refusal}"
            ) from None


def _caveats(subjects: Sequence[Subject], setups: Sequence[Setup], groups: dict[str, list[int]]) -> list[str]:
    notes = []
    moved = [
        subject.run
        for subject, setup in zip(subjects, setups, strict=True)
        if (subject.config.env, subject.config.tasks.pool) != (setup.config.env, setup.config.tasks.pool)
    ]
    if moved:
        notes.append(
            f"All runs played in the first run's env. These were trained in another: {', '.join(moved)}."
        )
    if any(len(members) < _FEW_RUNS for members in groups.values()):
        notes.append(
            f"With fewer than {_FEW_RUNS} runs in a group, its intervals miss how much seeds differ."
        )
    return notes


def _summarise(members: dict[str, list[Played]]) -> dict[str, Any]:
    returns = {
        group: np.array([[episode.total for episode in run.episodes] for run in runs])
        for group, runs in members.items()
    }
    tasks = [episode.task for episode in next(iter(members.values()))[0].episodes]
    groups = [
        {"name": group, **describe(returns[group], tasks), "runs": [_of_run(run) for run in runs]}
        for group, runs in members.items()
    ]
    pairs = []
    for better, worse in combinations(sorted(returns, key=lambda group: -returns[group].mean()), 2):
        probability, interval = improvement(returns[better], returns[worse], tasks)
        pairs.append({"group": better, "over": worse, "probability": probability, "interval": interval})
    return {"episodes": len(tasks), "groups": groups, "improvement": pairs}


def _of_run(run: Played) -> dict[str, Any]:
    subject = run.subject
    return {
        "run": subject.run,
        "training_run_id": subject.run_id,
        "seed": subject.config.seed,
        "checkpoint_step": subject.checkpoint.env_steps,
        **summarise(run.episodes, run.multi_agent),
    }


def _write(output: Output, title: str, members: dict[str, list[Played]], summary: dict[str, Any]) -> None:
    rows = (
        {"group": group, "run": run.subject.run, **episode_row(episode, run.multi_agent)}
        for group, runs in members.items()
        for run in runs
        for episode in run.episodes
    )
    write_csv(output.scratch / "episodes.csv", rows)
    curves = [[learning_curve(run.subject.folder) for run in runs] for runs in members.values()]
    plot_comparison(output.scratch / "comparison.png", title, summary["groups"], curves)


def learning_curve(folder: RunFolder) -> np.ndarray:
    """[2, points]: env steps and training's mean return. A killed run may have left half a line."""
    points = []
    with suppress(FileNotFoundError):
        for line in folder.metrics.read_bytes().splitlines():
            with suppress(ValueError, KeyError):
                point = json.loads(line)
                points.append((point["env_steps"], point["return_mean"]))
    return np.array(points, float).reshape(-1, 2).T


def _print(summary: dict[str, Any]) -> None:
    rows = []
    for group in summary["groups"]:
        runs = group["runs"]
        rows.append([group["name"], len(runs), *terminal.score_cells(group)])
        rows += [
            [f"  seed {run['seed']}", "", *terminal.score_cells(run, "return_")]
            for run in runs
            if len(runs) > 1
        ]
    terminal.print_table(("return", "runs", *terminal.SCORE_HEADS), rows)
    if summary["improvement"]:
        rows = [
            [
                f"{pair['group']} > {pair['over']}",
                f"{pair['probability']:.2f}",
                terminal.interval(pair["interval"]),
            ]
            for pair in summary["improvement"]
        ]
        terminal.print_table(("on the same episode", "probability", "95% interval"), rows)
    terminal.print_notes(summary["notes"])
