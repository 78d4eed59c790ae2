"""A search's picture: each trial's score against each setting."""

import math
import textwrap
from pathlib import Path
from typing import Any

from rlops.evaluation.plots import new_figure
from rlops.search.ranges import Interval
from rlops.search.study import Study

_MARKS: dict[str, dict[str, Any]] = {
    "best": {"marker": "*", "s": 170, "color": "C1", "zorder": 3},
    "finished": {"marker": "o", "color": "C0"},
    "stopped early": {"marker": "x", "color": "0.55"},
}


def plot_settings(path: Path, study: Study, best: int | None) -> None:
    """If trials have reached a goal, it shows their steps, since their scores are all alike."""
    state, ranges = study.state, study.ranges
    trials = [each for each in state.trials if each.score is not None and not each.is_rerun]
    by_steps = any(each.reached_goal for each in trials)
    if by_steps:
        trials = [each for each in trials if each.reached_goal]
    kinds = [
        "best" if each.candidate == best else "finished" if each.status == "finished" else "stopped early"
        for each in trials
    ]
    columns = min(3, len(ranges))
    rows = math.ceil(len(ranges) / columns)
    with new_figure(
        path, f"search={study.config.search.name}", max(6, 4 * columns), 0.6 + 3 * rows
    ) as figure:
        for index, (key, values) in enumerate(ranges.items(), 1):
            axes = figure.add_subplot(rows, columns, index, xlabel=key)
            axes.set_ylabel("env steps to the goal" if by_steps else "score")
            texts = [state.candidates[each.candidate].texts[key] for each in trials]
            if isinstance(values, Interval):
                places = list(map(float, texts))
                if values.is_log:
                    axes.set_xscale("log")
                    # The usual labels are math text, which the figure's style turns off.
                    axes.xaxis.set_major_formatter("{x:g}")
                    axes.xaxis.set_minor_formatter("")
            else:
                shown = [text for text in values.values if text in texts]
                places = [shown.index(text) for text in texts]
                axes.set_xticks(range(len(shown)), [textwrap.fill(text, 14) for text in shown])
            heights = [each.env_steps if by_steps else each.score for each in trials]
            for kind, style in _MARKS.items():
                if points := [
                    point for *point, own in zip(places, heights, kinds, strict=True) if own == kind
                ]:
                    axes.scatter(*zip(*points, strict=True), label=kind, **style)
            if index == 1:
                axes.legend(fontsize="small", frameon=True)
