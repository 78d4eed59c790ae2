"""From the command line to a job on the chosen target."""

from dataclasses import replace

from rlops.backends.local import local_capacity
from rlops.config.loading import expand_sweep, help_text, load_config, resume_source
from rlops.config.overrides import parse_command_line
from rlops.config.resume import config_for_resume
from rlops.config.schema import Config
from rlops.errors import ConfigError
from rlops.plan.describe import describe_plan
from rlops.plan.model import described_capacity
from rlops.plan.planner import make_plan


def main(args: list[str]) -> int:
    if {"-h", "--help"} & set(args):
        print(help_text())
        return 0
    if (jobs := expand_sweep(args)) is not None:
        return _sweep(jobs)
    return launch(config_for(args))


def _sweep(jobs: list[list[str]]) -> int:
    from rlops.cli.cluster import run_until_signal
    from rlops.search import check_sweep, run_sweep, sweep_labels

    labels, configs = sweep_labels(jobs), [config_for(args) for args in jobs]
    check_sweep(configs)
    if not configs[0].dry_run:
        return run_until_signal(lambda: run_sweep(labels, configs))
    for label, config in zip(labels, configs, strict=True):
        # As a comment, so that a stream of manifests stays YAML.
        print(f"# {label if label.isprintable() else repr(label)}", flush=True)
        launch(config)
    return 0


def config_for(args: list[str]) -> Config:
    source = resume_source(args)
    if source is None:
        return load_config(args)
    from rlops.tracking.fetch import open_run

    uris = [each.text for each in parse_command_line(args).overrides if each.key == "tracking.uri"]
    folder = open_run(source, uris[-1] if uris else None, checkpoints=False)
    return replace(config_for_resume(folder.config, args), resume=source)


def launch(config: Config) -> int:
    if config.cluster.name != "local":
        from rlops.cli.cluster import run_remote

        return run_remote(config)
    if config.dry_run:
        print(describe_plan(config, make_plan(config, described_capacity(config) or local_capacity())))
        return 0
    if config.cluster.nodes:
        raise ConfigError(
            "cluster.nodes describes a cluster, and cluster=local runs here. Add dry_run=true, or drop it."
        )
    from rlops.cli.train import run_local

    return run_local(config)
