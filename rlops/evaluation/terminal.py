"""The progress bar and the tables."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

_LINE_EVERY_S, _REDRAW_EVERY_S = 5, 0.1
_WIDTH_OF_A_LOG = 200
SCORE_HEADS = ("mean", "95% interval", "IQM", "95% interval")


@contextmanager
def progress(total: int) -> Iterator[Callable[[int], None]]:
    """Yields what to call with each count of episodes that ended. Off a terminal, it prints plain lines."""
    on_terminal = sys.stdout.isatty()
    # It draws only when told to, and leaves the streams alone, so that a debugger's prompt stays readable.
    bar = Progress(
        *("episodes", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, done, shown_at = bar.add_task("", total=total), 0, time.monotonic()

    def advance(ended: int) -> None:
        nonlocal done, shown_at
        done += ended
        is_due = time.monotonic() - shown_at >= (_REDRAW_EVERY_S if on_terminal else _LINE_EVERY_S)
        if ended and (is_due or done == total):
            shown_at = time.monotonic()
            if on_terminal:
                bar.update(task, completed=done, refresh=True)
            else:
                print(f"episodes {done}/{total}", flush=True)

    if on_terminal:
        with bar:
            yield advance
    else:
        yield advance


def number(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"


def interval(bounds: Sequence[float] | None) -> str:
    return f"{number(bounds[0])} to {number(bounds[1])}" if bounds else "-"


def score_cells(scores: Mapping[str, Any], prefix: str = "") -> list[str]:
    cells = []
    for name in ("mean", "iqm"):
        cells += [number(scores[prefix + name]), interval(scores[f"{prefix}{name}_interval"])]
    return cells


def print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        print(f"\nNote: {note}")


def print_table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, head in enumerate(heads):
        table.add_column(head, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    print()
    Console(width=None if sys.stdout.isatty() else _WIDTH_OF_A_LOG).print(table)
