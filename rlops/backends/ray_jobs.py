"""cluster=ray: jobs on a running Ray cluster."""

import re
import shlex
import uuid
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from rlops.backends import bundle, following
from rlops.backends.jobs_api import JobsApi, NotFound, connect
from rlops.backends.mlflow_route import Route, find_route
from rlops.backends.record import Record, remembered
from rlops.backends.request import ENTRYPOINT, Request
from rlops.backends.site import MADE_TO_FIT, driver_reservation, node_of
from rlops.backends.user_code import Code
from rlops.config.schema import Config, RayCluster
from rlops.errors import EXIT_FAILED, ConfigError, Failure
from rlops.plan.describe import describe_plan
from rlops.plan.model import Capacity, described_capacity
from rlops.plan.planner import make_plan
from rlops.plan.processes import Demand

# Ray's own cap on a request.
_LIMIT = bundle.Limit(100 * bundle.MIB, "put data where the nodes can fetch it")
_OLDEST_PYTHON = (3, 11)


class RayJob:
    def __init__(self, api: JobsApi, name: str) -> None:
        self.name = name
        address = [] if _record_of(api) else [f"cluster.address={api.shown}"]
        self.arguments = shlex.join([name, *address])
        self._api = api
        self._message = ""

    def poll(self, relay: following.Relay) -> int | None:
        try:
            info = self._api.job(self.name)
        except NotFound:
            raise Failure(f"The Ray cluster at {self._api.shown} has no job {self.name}.") from None
        status, message = info["status"], info.get("message") or ""
        ended = status in ("SUCCEEDED", "FAILED", "STOPPED")
        if status == "PENDING":
            if message != self._message:
                following.say(message)
            self._message = message
            return None
        try:
            relay.update(self._api.log(self.name), final=ended)
        except Failure:
            # The log lives on the driver's node, which may be the very thing that was lost.
            if not ended:
                raise
        return _exit_code(info, relay) if ended else None

    def stop(self) -> None:
        self._api.stop(self.name)


def launch(config: Config) -> int:
    cluster = _section(config)
    following.require_fresh_folder(config)
    described = described_capacity(config)
    if config.dry_run and described:
        print(describe_plan(config, make_plan(config, described)))
        return 0
    api = _checked_cluster(cluster)
    live = _live_capacity(api, config)
    plan = make_plan(config, described or live)
    code, route = Code(cluster.include, cluster.exclude), _route(api, config)
    request = Request(
        uuid.uuid4().hex,
        config=bundle.portable_config(config, code, route.launcher),
        environment=route.environment(credentials=True),
        elastic=live.elastic,
    )
    archive = bundle.pack(code, request, _LIMIT)
    print(bundle.describe_upload(code, archive), flush=True)
    if config.dry_run:
        print(describe_plan(config, plan))
        return 0
    job = _submit(api, config, archive, driver_reservation(plan))
    return following.see_through(job, config, request.key, route.launcher)


def submit_command(module: str, args: list[str], config: Config, targets: dict[str, str], cpus: int) -> int:
    """Run `module`'s `main` on `cpus` cores of one node, with the code of `config` and of `targets`.

    `targets` are added to `args` as key=target, under the names that the nodes know them by.
    """
    cluster = _section(config)
    code = Code(cluster.include, cluster.exclude)
    bundle.add_targets(config, code)
    moved = [f"{key}={code.add_target(target, key)}" for key, target in targets.items()]
    api = _checked_cluster(cluster)
    live = _live_capacity(api, config)
    if not live.elastic and cpus > (largest := max((node.cpus for node in live.nodes), default=0)):
        raise ConfigError(
            f"workers x threads comes to {cpus} cores on one node, and the largest at {api.shown} has "
            f"{largest:g}. Lower workers or threads."
        )
    environment = _route(api, config).environment(credentials=True)
    archive = bundle.pack(code, Request(uuid.uuid4().hex, None, [module, *args, *moved], environment), _LIMIT)
    print(bundle.describe_upload(code, archive), flush=True)
    job = _submit(api, config, archive, Demand(cpus, 0))
    if cluster.detach:
        print(following.commands(job))
        return 0
    return following.follow(job, cluster.wait_s, owned=True)[0]


def capacity(config: Config) -> Capacity:
    return described_capacity(config) or _live_capacity(_checked_cluster(_section(config)), config)


def route(config: Config) -> Route:
    return _route(connect(_section(config).address), config)


def attach(config: Config, name: str) -> RayJob:
    api = connect(_section(config).address)
    try:
        api.job(name)
    except NotFound:
        raise ConfigError(
            f"{api.shown} has no job {name}. List them with `python -m rlops.cluster jobs`."
        ) from None
    return RayJob(api, name)


def list_jobs(config: Config) -> list[tuple[str, str, datetime]]:
    jobs = connect(_section(config).address).jobs()
    return [
        (job["submission_id"], job["status"], datetime.fromtimestamp(job["start_time"] / 1000))
        for job in jobs
    ]


def require_same_ray(version: str, where: str) -> None:
    own = metadata.version("ray")
    if version.split(".")[:2] != own.split(".")[:2]:
        raise ConfigError(
            f"{where} runs Ray {version}, and this rlops needs {own}. Use the image from `make image`."
        )


def _section(config: Config) -> RayCluster:
    if not isinstance(config.cluster, RayCluster):
        raise ConfigError(f"cluster={config.cluster.name} cannot run this command. Use cluster=ray.")
    name = config.cluster.job_name
    if name is not None and not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise ConfigError(f"cluster.job_name={name}: use up to 100 letters, digits, dots and dashes.")
    return config.cluster


def _checked_cluster(cluster: RayCluster) -> JobsApi:
    api = connect(cluster.address)
    versions = api.versions()
    require_same_ray(versions["rayVersion"], f"The cluster at {api.shown}")
    if tuple(map(int, versions["pythonVersion"].split(".")[:2])) < _OLDEST_PYTHON:
        raise ConfigError(
            f"The cluster at {api.shown} runs Python {versions['pythonVersion']}, and rlops needs 3.11+."
        )
    return api


def _live_capacity(api: JobsApi, config: Config) -> Capacity:
    """The largest node comes first, as the one that the driver can be given."""
    found, setting = api.nodes(), _section(config).autoscaling
    nodes = sorted((node_of(node["resources_total"]) for node in found), key=lambda n: (-n.gpus, -n.cpus))
    managed = any("ray.io/node-group" in (node["labels"] or {}) for node in found)
    live = Capacity(tuple(nodes), managed if setting == "auto" else setting)
    # A driver that asks for a GPU makes the autoscaler bring a node for it.
    awaits_gpu = live.elastic and not live.gpus and config.gpu.name not in ("none", "auto")
    return MADE_TO_FIT if awaits_gpu else live


def _record_of(api: JobsApi) -> Record | None:
    record = remembered()
    return record if record and record.address == api.address else None


def _route(api: JobsApi, config: Config) -> Route:
    return find_route(config, _section(config), _record_of(api))


def _submit(api: JobsApi, config: Config, archive: bytes, driver: Demand) -> RayJob:
    cluster = _section(config)
    name, runtime_env = bundle.job_name(config, cluster), bundle.runtime_env(cluster)
    if cluster.job_name and any(job["submission_id"] == name for job in api.jobs()):
        raise ConfigError(
            f"cluster.job_name={name}: the cluster already has such a job. Choose another name."
        )
    if (record := _record_of(api)) and record.target == "local":
        # That Ray has a home folder of its own, and a user's env may look for things in the real one.
        runtime_env["env_vars"].setdefault("HOME", str(Path.home()))
    api.submit(
        {
            "submission_id": name,
            "entrypoint": ENTRYPOINT,
            "entrypoint_num_cpus": driver.cpus,
            "entrypoint_num_gpus": driver.gpus,
            "runtime_env": runtime_env | {"working_dir": api.upload(archive)},
        }
    )
    print(f"Submitted {name} to {api.shown}", flush=True)
    return RayJob(api, name)


def _exit_code(info: dict[str, Any], relay: following.Relay) -> int:
    if info["status"] != "FAILED":
        return 0 if info["status"] == "SUCCEEDED" else following.EXIT_STOPPED
    if relay.outcome and relay.outcome.exit_code:
        return relay.outcome.exit_code
    # The rest of Ray's message repeats the log.
    reason = info["message"].partition(", last available logs")[0].rstrip(".")
    killed = info.get("driver_exit_code") in (-9, 137)
    hint = " A killed driver has most often run out of memory." if killed else ""
    following.say(f"the job {info['submission_id']} failed: {reason}.{hint}")
    return EXIT_FAILED
