"""A sweep or a search as a command: its dry run, its signals and its exit code."""

from collections.abc import Callable
from dataclasses import replace

from rlops.cli.cluster import run_until_signal
from rlops.cli.train import prepare_private_ray
from rlops.config.schema import Config, SearchConfig
from rlops.search.checks import check_study, needs_own_jobs, trial_plans
from rlops.search.launching import capacity_for, run_study
from rlops.search.reports import describe_space
from rlops.search.study import Study


def launch_study(study: Study, launch: Callable[[Config], int]) -> int:
    """`launch` does the dry run of one config."""
    config = study.config
    check_study(study)
    # On KubeRay, a dry run prints the manifests of the one job.
    if not config.dry_run or (config.cluster.prints_manifests and not needs_own_jobs(study)):
        return run_until_signal(lambda: run_study(study, prepare_private_ray))
    if not study.is_sweep:
        trial_plans(study, capacity_for(study))
        print(describe_space(study, str(config.run.dir)), flush=True)
        return launch(replace(config, search=SearchConfig(), resume=None, run=replace(config.run, dir=None)))
    for candidate in study.state.candidates:
        # As a comment, so that a stream of manifests stays YAML.
        print(f"# {candidate.label if candidate.label.isprintable() else repr(candidate.label)}", flush=True)
        launch(study.config_of(candidate))
    return 0
