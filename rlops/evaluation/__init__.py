"""Evaluates and compares saved runs.

Each function takes the KEY=VALUE strings of its command. Each imports torch and RLlib, which takes seconds,
only once its input has been accepted.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rlops.config.overrides import Argument
from rlops.config.targets import is_scripted
from rlops.errors import ConfigError
from rlops.evaluation.inputs import (
    CompareOptions,
    EvaluateOptions,
    SavedRun,
    open_saved_run,
    parse_options,
    require_even,
    require_local,
)
from rlops.evaluation.output import QUIET, Reporter, claim_output
from rlops.runs.checkpoints import run_and_step
from rlops.runs.sweeps import best_run, runs_to_compare

_EVALUATION_FILES = ("steps.parquet", "returns.png", "hook.png", "episode-0.gif")


def evaluate_run(
    args: Sequence[Argument], hook: Callable[..., Any] | None = None, reporter: Reporter = QUIET
) -> dict[str, Any]:
    """Returns the content of summary.json. `hook` is a function to use in place of hook=TARGET."""
    options, overrides = parse_options(EvaluateOptions, args)
    if hook is not None and options.hook:
        raise ConfigError(f"hook={options.hook} was given as well as a hook function. Leave one out.")
    require_local(overrides)
    run = open_saved_run(best_run(options.run), options.checkpoint, overrides)
    with claim_output(options.out, "evaluations", _EVALUATION_FILES, [run], reporter) as output:
        from rlops.evaluation.scoring import evaluate

        return evaluate(options, run, options.hook if hook is None else hook, output, reporter)


def compare_runs(args: Sequence[Argument], reporter: Reporter = QUIET) -> dict[str, Any]:
    """Returns the content of summary.json."""
    options, overrides = parse_options(CompareOptions, args)
    # A run's folder may be called `random`.
    names = [f"./{name}" if is_scripted(name) and os.path.isdir(name) else name for name in options.runs]
    options = replace(options, runs=[run for name in names for run in runs_to_compare(name)])
    which = "last" if options.checkpoint == "all" else options.checkpoint
    found = [(name, *run_and_step(name)) for name in options.runs if not is_scripted(name)]
    runs = [open_saved_run(run, which if run == name else step, overrides) for name, run, step in found]
    if _plays_matches(options, runs):
        with claim_output(options.out, "comparisons", ["comparison.png"], runs, reporter) as output:
            from rlops.evaluation.tournament import play_tournament

            return play_tournament(options, runs, output, reporter)
    options = replace(options, stochastic=options.stochastic is True)
    folders = [run.folder.path.resolve() for run in runs]
    for run, folder in zip(runs, folders, strict=True):
        if folders.count(folder) > 1:
            raise ConfigError(f"runs names {run.name} twice, which would narrow the intervals. Name it once.")
    with claim_output(options.out, "comparisons", ["comparison.png"], runs, reporter) as output:
        from rlops.evaluation.comparison import compare

        return compare(options, runs, output, reporter)


def _plays_matches(options: CompareOptions, runs: Sequence[SavedRun]) -> bool:
    if not runs:
        raise ConfigError("runs has only scripted players. Add a run: they play in its env.")
    scripted = [f"runs has {name}" for name in options.runs if is_scripted(name)]
    only_for_matches = ["checkpoint=all"] if options.checkpoint == "all" else scripted
    if options.matches is False and only_for_matches:
        raise ConfigError(f"{only_for_matches[0]}, and that is for matches alone. Remove matches=false.")
    if len(options.runs) < 2 and options.checkpoint != "all":
        raise ConfigError(
            f"runs=[{options.runs[0]}] needs at least 2 items. Add a run, or set checkpoint=all."
        )
    is_wanted = bool(only_for_matches) or runs[0].config.self_play.is_on
    if plays := is_wanted if options.matches == "auto" else options.matches:
        require_even(options)
    return plays
