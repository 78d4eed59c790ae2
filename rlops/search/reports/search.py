"""A search's ranking, its verdict and its files."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from rlops.config.experiment_file import experiment_text
from rlops.runs.commands import program
from rlops.runs.folder import RunFolder, write_json
from rlops.search.pbt import schedule_of
from rlops.search.ranking import Verdict, judge, ranked, ranked_finishers
from rlops.search.reports.common import (
    FORMAT_VERSION,
    Report,
    estimate_cells,
    short_number,
    span_text,
    trial_row,
    with_best,
)
from rlops.search.state import START, Candidate
from rlops.search.study import Study
from rlops.utils import format_table, write_atomically

BEST_FILE, SUMMARY_FILE = "best.yaml", "summary.json"
_MOST_ROWS = 10


def best_arguments(folder: Path) -> list[str]:
    return ["--config-dir", str(folder), "--config-name", "best"]


def search_report(study: Study, folder: RunFolder, about: dict[str, Any]) -> Report:
    config, state = study.config, study.state
    order, verdict = ranked(config, state), judge(config, state)
    best = _best(study, verdict)
    conclusion = list(_conclusion(study, best, verdict))
    steps = _steps_spent(study)
    spent = f"The trials took {steps['trials']:,} env steps"
    spent += f", of {steps['unpruned']:,} with none pruned." if steps["unpruned"] else "."
    lines = [
        *_ranking_table(study, order),
        spent,
        *(_rerun_table(study, verdict) if verdict else ()),
        "",
        *conclusion,
    ]
    rows = [
        {"index": trial.index, "candidate": trial.candidate, "seed": trial.seed, "is_rerun": trial.is_rerun}
        | trial_row(study, trial, folder)
        for trial in state.trials
    ]
    summary = about | {"space": state.space, "env_steps": steps, "ranking": order, "trials": rows}
    summary |= {"fresh_seeds": verdict and _verdict_data(study, verdict), "conclusion": " ".join(conclusion)}
    report = Report(best is not None, lines, [folder.path / SUMMARY_FILE])
    summary["best"] = None
    if best is not None:
        candidate = state.candidates[best]
        own = [trial for trial in state.trials if trial.candidate == best and trial.status == "finished"]
        trial = own[0] if candidate.schedule_of is None else state.trials[candidate.schedule_of]
        summary["best"] = {"candidate": best, "settings": candidate.texts, "trial": trial.index}
        report = with_best(report, rows[trial.index], candidate.label)
        write_atomically(
            folder.path / BEST_FILE,
            experiment_text(study.config_of(candidate), "\n".join(conclusion), folder.path),
        )
        report.files.append(folder.path / BEST_FILE)
        report.commands.append(f"Train it: {program()} launch {shlex.join(best_arguments(folder.path))}")
    write_json(folder.path / SUMMARY_FILE, summary)
    if order:
        from rlops.search.reports.plots import plot_settings

        plot_settings(picture := folder.path / "settings.png", study, best)
        report.files += [picture, *_write_schedule(study, folder, order[0])]
    return report


def _best(study: Study, verdict: Verdict | None) -> int | None:
    """None until the search is over."""
    state = study.state
    if state.has_trials_to_run:
        return None
    if study.config.search.fresh_seeds:
        return verdict.reruns[0].candidate if verdict and verdict.reruns[0].values else None
    replays = [index for index, each in enumerate(state.candidates) if each.schedule_of is not None]
    return next(iter(replays + ranked_finishers(study.config, state)), None)


def _conclusion(study: Study, best: int | None, verdict: Verdict | None) -> Iterator[str]:
    if best is None:
        yield (
            "The search is not over."
            if study.state.has_trials_to_run
            else "No config ran to its end with a score, so none is the best."
        )
        return
    candidate = study.state.candidates[best]
    yield f"Best: {candidate.label}."
    if not verdict:
        yield "It was not run on fresh seeds, so it may have been lucky."
    elif verdict.gain is None or verdict.gain_interval is None:
        yield "It cannot be compared with the start: a run on a fresh seed failed or had no score."
    else:
        unit = " env steps" if verdict.by_steps else ""
        gain = f"{short_number(verdict.gain)}{unit} (95% interval {span_text(verdict.gain_interval)})"
        if verdict.is_better:
            yield f"It is better than the start, by {gain}."
        else:
            yield f"Nothing is better than the start beyond noise: the best finalist gains {gain}."
    if candidate.schedule_of is not None:
        schedule = schedule_of(study.state, study.state.trials[candidate.schedule_of])
        varied = [key for key in candidate.settings if len({str(each[key]) for _, each in schedule}) > 1]
        if flat := [key for key in varied if candidate.settings[key] == schedule[-1][1][key]]:
            yield f"These take no schedule, and have their last value throughout: {', '.join(flat)}."


def _steps_spent(study: Study) -> dict[str, int | None]:
    trials, config = study.state.trials, study.config
    own = [(trial.env_steps or 0) - (trial.copied_from or (0, 0))[1] for trial in trials]
    searched = [
        (trial, steps) for trial, steps in zip(trials, own, strict=True) if not trial.is_rerun and steps > 0
    ]
    # Under a goal or a time limit, nobody knows how long a pruned trial would have been.
    stop = config.stop
    has_goal = stop.score is not None or stop.return_mean is not None
    is_known = stop.env_steps and not (stop.minutes or config.search.generations) and not has_goal
    unpruned = sum(stop.env_steps or 0 if trial.status == "pruned" else steps for trial, steps in searched)
    return {
        "trials": sum(steps for _, steps in searched),
        "unpruned": unpruned if is_known else None,
        "fresh_seeds": sum(trial.env_steps or 0 for trial in trials if trial.is_rerun),
    }


def _ranking_table(study: Study, order: list[int]) -> list[str]:
    if not order:
        return []
    groups = study.state.by_candidate()
    rows = [("rank", "score", "env steps", "status", "trial", "settings")]
    for rank, index in enumerate(order[:_MOST_ROWS], 1):
        trials = groups[index]
        statuses = dict.fromkeys("reached the goal" if each.reached_goal else each.status for each in trials)
        rows.append(
            (
                str(rank),
                short_number(fmean(each.score or 0 for each in trials)),
                f"{fmean(each.env_steps or 0 for each in trials):,.0f}",
                ", ".join(statuses),
                ",".join(str(each.index) for each in trials),
                study.state.candidates[index].label,
            )
        )
    rest = len(groups) - len(rows) + 1
    return [*format_table(rows), *([f"{SUMMARY_FILE} has these and {rest} more."] if rest else [])]


def _rerun_table(study: Study, verdict: Verdict) -> list[str]:
    rows = [("env steps to the goal" if verdict.by_steps else "score", "95% interval", "seeds", "settings")]
    rows += [(*estimate_cells(each), study.state.candidates[each.candidate].label) for each in verdict.reruns]
    has_missed = verdict.by_steps and any(
        each.is_rerun and not each.reached_goal for each in study.state.trials
    )
    note = ["A run that missed the goal counts with the steps of the longest run."] if has_missed else []
    return ["", "On fresh seeds:", *format_table(rows), *note]


def _verdict_data(study: Study, verdict: Verdict) -> dict[str, Any]:
    configs = [
        {
            "candidate": each.candidate,
            "is_start": each.candidate == START,
            "settings": study.state.candidates[each.candidate].texts,
            "values": each.values,
            "mean": each.mean if each.values else None,
            "interval": each.interval if each.values else None,
        }
        for each in verdict.reruns
    ]
    gain = {"gain": verdict.gain, "gain_interval": verdict.gain_interval, "is_better": verdict.is_better}
    return {"measure": "env_steps" if verdict.by_steps else "score", "configs": configs, **gain}


def _write_schedule(study: Study, folder: RunFolder, leader: int) -> list[Path]:
    if not study.config.search.generations:
        return []
    (trial,) = study.state.by_candidate()[leader]
    steps = [
        {"env_steps": step, "settings": Candidate(each).texts}
        for step, each in schedule_of(study.state, trial)
    ]
    write_json(
        path := folder.path / "schedule.json",
        {"format_version": FORMAT_VERSION, "trial": trial.index, "schedule": steps},
    )
    return [path]
