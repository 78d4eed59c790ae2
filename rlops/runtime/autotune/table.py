"""What `parallel=auto` found, as a table."""

from collections.abc import Sequence

from rlops.runtime.autotune.candidates import Candidate
from rlops.runtime.autotune.estimates import Row

_HEADINGS = (
    "",
    "parallel",
    "workers",
    "slots each",
    "env processes",
    "overlap",
    "sampling ms",
    "steps/s",
    "",
)
_FASTEST_SHOWN = 3


def describe_rows(rows: Sequence[Row], chosen: Candidate) -> str:
    """Those that had a trial, the fastest few, and the best of each strategy."""
    ranked = sorted(rows, key=lambda row: -row.speed)
    best_of_kind = {(row.candidate.plan.strategy, row.candidate.plan.overlap): row for row in ranked[::-1]}
    notable = [*ranked[:_FASTEST_SHOWN], *best_of_kind.values()]
    shown = [row for row in ranked if row.tried or row.candidate == chosen or row in notable]
    lines = [_HEADINGS, *(_cells(row, row.candidate == chosen) for row in shown)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = [
        "  ".join(
            cell.rjust(width) if 1 < index < len(line) - 1 else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    ]
    learning = rows[0].learning
    note = (
        "The learner could not be timed, so steps/s is of sampling alone."
        if learning is None
        else f"Learning adds {1000 * learning:,.0f} ms to an iteration, unless it overlaps."
    )
    return "\n".join([*table, f"{note} {len(rows)} layouts were compared; * marks the choice."])


def _cells(row: Row, is_chosen: bool) -> tuple[str, ...]:
    plan = row.candidate.plan
    measured = "measured, Ray's part estimated" if plan.needs_ray else "measured"
    return (
        "*" if is_chosen else "",
        plan.strategy,
        str(plan.workers),
        str(plan.envs_per_worker),
        str(plan.env_processes or "-"),
        "yes" if plan.overlap else "no",
        f"{1000 * row.sampling:,.0f}",
        f"{row.speed:,.0f}" if row.speed >= 100 else f"{row.speed:.3g}",
        measured if row.tried else "estimated",
    )
