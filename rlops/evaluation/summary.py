"""From played episodes to `summary.json`, `episodes.csv` and metrics."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlops.evaluation.player import Episode, Layout
from rlops.evaluation.statistics import describe

FORMAT_VERSION = 1
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def summarise(episodes: Sequence[Episode], multi_agent: bool) -> dict[str, Any]:
    by_task = {}
    for task in filter(None, dict.fromkeys(episode.task for episode in episodes)):
        own = [episode for episode in episodes if episode.task == task]
        by_task[task] = {"episodes": len(own), **_scores(own), "agents": _by_agent(own, multi_agent)}
    return {
        "episodes": len(episodes),
        **{f"return_{name}": value for name, value in _scores(episodes).items()},
        "length_mean": float(np.mean([episode.length for episode in episodes])),
        "env_steps": sum(episode.length for episode in episodes),
        "tasks": by_task,
        "agents": _by_agent(episodes, multi_agent),
        "hook": _hook_means(episodes),
    }


def _scores(episodes: Sequence[Episode], agent: str | None = None) -> dict[str, Any]:
    returns = [episode.total if agent is None else episode.returns[agent] for episode in episodes]
    return describe(np.array(returns), [episode.task for episode in episodes])


def _by_agent(episodes: Sequence[Episode], multi_agent: bool) -> dict[str, dict[str, Any]]:
    return {agent: _scores(episodes, agent) for agent in episodes[0].returns} if multi_agent else {}


def _hook_means(episodes: Sequence[Episode]) -> dict[str, dict[str, float]]:
    """Each figure of an episode, averaged over the episodes that have it."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        for key, figures in episode.hook.items():
            for name, value in figures.items():
                if not isinstance(value, str):
                    found[key][name].append(value)
    return {
        key: {name: float(np.mean(each)) for name, each in figures.items()} for key, figures in found.items()
    }


def metrics_of(summary: Mapping[str, Any]) -> dict[str, float]:
    metrics = {name: summary[name] for name in ("return_mean", "return_iqm", "return_std", "length_mean")}
    if interval := summary["return_mean_interval"]:
        metrics["return_mean_low"], metrics["return_mean_high"] = interval
    for kind in ("task", "agent"):
        metrics |= {f"{kind}_return/{name}": each["mean"] for name, each in summary[f"{kind}s"].items()}
    for key, figures in summary["hook"].items():
        metrics |= {f"hook/{key}/{name}": value for name, value in figures.items()}
    return {f"evaluation/{name}": value for name, value in metrics.items()}


def notes_on(episodes: Sequence[Episode], layout: Layout, max_steps: int) -> list[str]:
    """What a reader must know to trust the figures."""
    notes = []
    if not layout.seeds_per_slot:
        notes.append(
            f"This vector env cannot seed one slot. Each of its {layout.slots} slots played a fixed quota of "
            "episodes, and all slots were seeded together, so an episode's seed does not replay it alone."
        )
    if capped := sum(episode.ending == "capped" for episode in episodes):
        notes.append(f"{capped} of {len(episodes)} episodes were cut off at max_steps={max_steps}.")
    return notes


def episode_row(episode: Episode, multi_agent: bool) -> dict[str, Any]:
    row = {
        "episode": episode.number,
        "seed": episode.seed,
        "return": episode.total,
        "length": episode.length,
        "ending": episode.ending,
    }
    if episode.task is not None:
        row["task"] = episode.task
    if multi_agent:
        row |= {f"return.{agent}": value for agent, value in episode.returns.items()}
    for key, figures in episode.hook.items():
        row |= {f"hook.{key}.{name}": value for name, value in figures.items()}
    return row


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    safe = [{column: _as_text(value) for column, value in row.items()} for row in rows]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(column for row in safe for column in row)))
        writer.writeheader()
        writer.writerows(safe)


def _as_text(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
