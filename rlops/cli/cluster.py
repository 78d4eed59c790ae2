"""python -m rlops.cluster: start and stop a cluster, and look after the jobs on one."""

import argparse
from collections.abc import Callable

from rlops.backends import following, kuberay, ray_jobs
from rlops.backends.dev_cluster.options import TARGETS, Options
from rlops.cli.process import run_command
from rlops.config.loading import load_config
from rlops.errors import ConfigError


def main(args: list[str]) -> int:
    arguments = vars(_parser().parse_args(args))
    command = arguments.pop("command")
    if command in ("jobs", "follow", "stop"):
        return _job_command(command, arguments.get("job", ""), arguments["settings"])
    from rlops.backends import dev_cluster

    if command == "up":
        return dev_cluster.up(
            Options(**{name: value for name, value in arguments.items() if value is not None})
        )
    return dev_cluster.status() if command == "status" else dev_cluster.down()


def _job_command(command: str, name: str, settings: list[str]) -> int:
    config = load_config(["cluster=ray", *settings])
    if config.cluster.name == "local":
        raise ConfigError("cluster=local keeps no list of jobs. Use cluster=ray or cluster=kuberay.")
    target = ray_jobs if config.cluster.name == "ray" else kuberay
    if command == "jobs":
        jobs = sorted(target.list_jobs(config), key=lambda job: job[2])
        lines = [f"{started:%Y-%m-%d %H:%M}  {state:<18}  {job}" for job, state, started in jobs]
        print("\n".join(lines) or "No jobs.")
        return 0
    job = target.attach(config, name)
    if command == "follow":
        return following.follow(job, config.cluster.wait_s, owned=False)[0]
    job.stop()
    print(f"Asked {name} to stop.")
    return 0


def _between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least} and {most}")
        return int(text)

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m rlops.cluster")
    commands = parser.add_subparsers(dest="command", required=True)
    up = commands.add_parser("up", help="start Ray and MLflow, and remember where (make cluster-up)")
    up.add_argument("--target", choices=TARGETS, help="default: compose if an engine answers, else local")
    up.add_argument("--dashboard-port", type=_between(1, 65535), help="default: 8265")
    up.add_argument("--mlflow-port", type=_between(1, 65535), help="default: 5000")
    up.add_argument("--wait-s", type=_between(1, 86400), help="how long to wait for health; default: 600")
    up.add_argument("--cpus", type=_between(1, 4096), help="local, compose: of each Ray node")
    up.add_argument("--workers", type=_between(0, 256), help="compose: worker containers; default: 1")
    up.add_argument("--compose-override", help="compose: one more compose file")
    up.add_argument("--image", help="compose, kind, kuberay: the image to run")
    up.add_argument("--context", help="kuberay: the kubeconfig context")
    up.add_argument("--overlay", help="kuberay: dev (default), gpu, production or a folder")
    commands.add_parser("status", help="say whether that cluster answers (make cluster-status)")
    commands.add_parser("down", help="stop what up started, and keep the runs (make cluster-down)")
    for name, text in {
        "jobs": "list the jobs",
        "follow": "print a job's log, and exit with its result",
        "stop": "stop a job",
    }.items():
        command = commands.add_parser(name, help=text)
        if name != "jobs":
            command.add_argument("job")
        command.add_argument("settings", nargs="*", help="such as cluster.address=URL or cluster=kuberay")
    return parser


if __name__ == "__main__":
    run_command(main)
