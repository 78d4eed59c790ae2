"""What a sweep or a search says as it begins, and what it prints, writes and tracks as it ends."""

from dataclasses import asdict

from rlops.runs.folder import RunFolder
from rlops.search.reports.common import FORMAT_VERSION, Report
from rlops.search.reports.search import search_report
from rlops.search.reports.sweep import sweep_report
from rlops.search.study import Study


def describe_space(study: Study, run: str) -> str:
    """`run` is its folder, or its MLflow run."""
    search, state = study.config.search, study.state
    if study.is_sweep:
        return f"Sweep of {len(state.trials)} jobs in {run}"
    seeds = f" on {len(state.seeds)} seeds" if len(state.seeds) > 1 else ""
    head = f"Search ({search.name}) of {search.trials or len(study.jobs)} configs{seeds} in {run}"
    return "\n".join([head, *(f"  {key}={text}" for key, text in state.space.items())])


def write_report(study: Study, folder: RunFolder, parent_run_id: str) -> Report:
    about = {
        "format_version": FORMAT_VERSION,
        "mlflow_run_id": parent_run_id,
        "score": asdict(study.config.score),
    }
    return (sweep_report if study.is_sweep else search_report)(study, folder, about)
