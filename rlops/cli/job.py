"""The entrypoint of every job on a cluster. It runs in the job's working folder, beside the request."""

import os
import shutil
import socket
import sys
import tempfile
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from rlops.backends.request import JOB_TAG, REQUEST_FILE, JobOutcome, JobRequest
from rlops.cli.process import run_command
from rlops.errors import EXIT_FAILED, ConfigError
from rlops.runs.folder import RunFolder, read_result

if TYPE_CHECKING:
    from rlops.config.schema import Config


def run(request: JobRequest, folder: RunFolder) -> int:
    os.environ.update(request.environment)
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        raise ConfigError(
            "The cluster's nodes have no MLFLOW_TRACKING_URI, so the job's results would have nowhere to go. "
            "Set tracking.uri to an MLflow server that the nodes can reach."
        )
    # rlops itself was uploaded, so this is where a node that lacks its dependencies shows.
    try:
        module = import_module(request.command[0] if request.command else "rlops.cli.train")
        from rlops.backends.ray_cluster import ClusterBackend
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The cluster's nodes have no module {error.name}. Use the image from `make image`, "
            "or install rlops's dependencies there or with cluster.pip."
        ) from None
    if request.command:
        return module.main(request.command[1:])
    if request.search:
        from rlops.cli.cluster import run_until_signal
        from rlops.search.launching import run_as_job

        return run_until_signal(
            partial(run_as_job, _config(request, folder), request.search, request.environment)
        )
    return module.run_job(_config(request, folder), ClusterBackend(request.elastic, request.sized_for_plan))


def _config(request: JobRequest, folder: RunFolder) -> "Config":
    from rlops.config.stored import from_dict
    from rlops.config.targets import RUN_ID
    from rlops.tracking.fetch import find_run, mark_killed
    from rlops.tracking.lasting import require_lasting_artifacts

    assert request.config is not None
    config = from_dict(request.config)
    resume = config.resume
    if earlier := find_run(None, config.tracking.experiment, {JOB_TAG: request.key}):
        print(f"An earlier attempt began the MLflow run {earlier}. Continuing it.")
        mark_killed(earlier, None)
        resume = earlier
    run_id = resume if resume and RUN_ID.fullmatch(resume) else None
    require_lasting_artifacts(config.tracking.experiment, run_id)
    return replace(
        config,
        resume=resume,
        run=replace(config.run, dir=str(folder.path)),
        tracking=replace(config.tracking, tags={**config.tracking.tags, JOB_TAG: request.key}),
    )


def _is_delivered(folder: RunFolder) -> bool:
    if not folder.spool.is_dir():
        return True
    from rlops.tracking.spool import Spool

    return Spool(folder).is_delivered()


def conclude(code: int, folder: RunFolder) -> JobOutcome:
    """A node's disk is no place to keep runs. One that MLflow has not got stays there, and is no success."""
    result = read_result(folder) if folder.result.is_file() else None
    if _is_delivered(folder):
        shutil.rmtree(folder.path.parent, ignore_errors=True)
    elif result and result["status"] == "finished":
        reason = (
            f"The job reached {result['reason']}, but MLflow has not got all of it. The run is in "
            f"{folder.path} on {socket.gethostname()}, for as long as that node lasts."
        )
        print(f"rlops: {reason}", file=sys.stderr)
        return JobOutcome(EXIT_FAILED, result | {"status": "failed", "reason": reason})
    return JobOutcome(code, result)


def scratch_folder() -> RunFolder:
    return RunFolder(Path(tempfile.mkdtemp(prefix="rlops-job-")) / "run")


def main() -> None:
    request = JobRequest.read(Path(REQUEST_FILE))
    folder = scratch_folder()
    code = EXIT_FAILED
    try:
        run_command(lambda _: run(request, folder))
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else EXIT_FAILED
    finally:
        outcome = conclude(code, folder)
        # One write, so that no worker's output lands in the middle of it.
        sys.stdout.write(outcome.line() + "\n")
        sys.stdout.flush()
    sys.exit(outcome.exit_code)


if __name__ == "__main__":
    main()
