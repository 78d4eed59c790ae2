"""The evaluate command's work, from an opened run to its report."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlops.config.schema import Config
from rlops.errors import ConfigError, did_you_mean
from rlops.evaluation import terminal
from rlops.evaluation.crew import open_crew
from rlops.evaluation.dealing import Block, deal
from rlops.evaluation.options import EvaluateOptions, Playing, given
from rlops.evaluation.output import Output, confirmed_run_id, params_of, tracked
from rlops.evaluation.player import Episode, Layout, Setup
from rlops.evaluation.plots import plot_hook, plot_returns
from rlops.evaluation.steps import join_parts
from rlops.evaluation.subject import Subject, env_name
from rlops.evaluation.summary import FORMAT_VERSION, episode_row, metrics_of, notes_on, summarise, write_csv
from rlops.models.policy_set import read_policy_set
from rlops.runs.folder import write_json


def evaluate(options: EvaluateOptions, overrides: Sequence[str], subject: Subject, output: Output) -> None:
    config, step = subject.config, subject.checkpoint.env_steps
    tasks = tasks_to_play(options, config)
    policy_set = read_policy_set(subject.checkpoint.path, config)
    setup = Setup(
        config,
        options.episodes,
        options.slots,
        options.stochastic,
        options.max_steps,
        options.hook,
        int(options.video),
        output.scratch,
    )
    title = f"{config.algo.name} at step {step:,} on {env_name(config)}"
    name = given(overrides, "run.name") or f"evaluate {title}"
    tags = {"rlops.kind": "evaluation", "rlops.training_run": subject.run_id or subject.run}
    with open_crew(min(options.workers, options.episodes), options.threads) as crew:
        layout = crew.open(setup, policy_set)
        blocks = blocks_for(options, layout, tasks)
        print(f"Evaluating {title}: {how_played(options)}.", flush=True)
        with tracked(output, subject.tracking, name, params_of(options, overrides), tags) as tracker:
            with terminal.progress(options.episodes) as advance:
                started = time.perf_counter()
                episodes = crew.play(blocks, advance)
                seconds = time.perf_counter() - started
            summary = {
                "format_version": FORMAT_VERSION,
                **summarise(episodes, policy_set.multi_agent),
                **_circumstances(options, subject, layout),
                "play_seconds": seconds,
                "notes": notes_on(episodes, layout, options.max_steps),
            }
            _print(summary)
            _write(output.scratch, title, options, episodes, summary)
            tracker.log_metrics(metrics_of(summary), step)
            write_json(
                output.scratch / "summary.json", summary | {"mlflow_run_id": confirmed_run_id(tracker)}
            )


def tasks_to_play(options: Playing, config: Config) -> list[int]:
    pool = list(config.tasks.pool)
    if options.task is None:
        if options.episodes < len(pool):
            raise ConfigError(
                f"episodes={options.episodes} cannot cover {len(pool)} tasks. Raise it, or set task=NAME."
            )
        return list(range(len(pool)))
    if options.task not in pool:
        remedy = did_you_mean(options.task, pool) if pool else "The run has none; leave it out."
        raise ConfigError(f"task={options.task} is not in tasks.pool. {remedy}")
    return [pool.index(options.task)]


def blocks_for(options: Playing, layout: Layout, tasks: Sequence[int]) -> list[Block]:
    if options.slots not in (None, layout.slots):
        raise ConfigError(f"slots={options.slots}: this env always has {layout.slots} slots. Leave it out.")
    return deal(options.episodes, options.seed, layout.slots, tasks, layout.tasks_per_slot)


def how_played(options: Playing) -> str:
    manner = "stochastic" if options.stochastic else "greedy"
    return f"{options.episodes:,} {manner} episode{'s' * (options.episodes > 1)}"


def _circumstances(options: EvaluateOptions, subject: Subject, layout: Layout) -> dict[str, Any]:
    return {
        "run": subject.run,
        "training_run_id": subject.run_id,
        "checkpoint_step": subject.checkpoint.env_steps,
        "env": env_name(subject.config),
        "seed": options.seed,
        "stochastic": options.stochastic,
        "workers": options.workers,
        "slots": layout.slots,
    }


def _write(
    folder: Path, title: str, options: EvaluateOptions, episodes: Sequence[Episode], summary: dict[str, Any]
) -> None:
    write_csv(folder / "episodes.csv", (episode_row(each, bool(summary["agents"])) for each in episodes))
    plot_returns(folder / "returns.png", f"{title}: {how_played(options)}", episodes, summary)
    if options.hook:
        join_parts(folder, folder / "steps.parquet")
        plot_hook(folder / "hook.png", title, folder / "steps.parquet", max(each.length for each in episodes))


def _print(summary: dict[str, Any]) -> None:
    rows = _rows("all", summary, "return_")
    for name, task in summary["tasks"].items():
        rows += _rows(f"task {name}", task)
    terminal.print_table(("return", "episodes", *terminal.SCORE_HEADS), rows)
    if summary["hook"]:
        heads = ("mean", "min", "max", "sum", "last")
        rows = [
            [key, *(terminal.number(each[name]) for name in heads)] for key, each in summary["hook"].items()
        ]
        terminal.print_table(("hook, in the average episode", *heads), rows)
    print(
        f"\nMean length {terminal.number(summary['length_mean'])}. "
        f"Played {summary['env_steps']:,} steps in {summary['play_seconds']:.1f} s."
    )
    terminal.print_notes(summary["notes"])


def _rows(label: str, scores: dict[str, Any], prefix: str = "") -> list[list[object]]:
    agents = [[f"  agent {name}", "", *terminal.score_cells(each)] for name, each in scores["agents"].items()]
    return [[label, scores["episodes"], *terminal.score_cells(scores, prefix)], *agents]
