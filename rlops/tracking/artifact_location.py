"""Whether a cluster job's artifacts would outlive its node."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

from rlops.errors import ConfigError
from rlops.tracking.destination import resolve_uri, without_credentials
from rlops.tracking.fetch import connected

# Ray unpacks each job's working folder in a folder of this name, and removes it after the job.
_RAY_WORKING_FOLDERS = "runtime_resources"


def require_lasting_artifacts(experiment: str, run_id: str | None) -> None:
    """Called on the node. `run_id` is the run that the job continues, which has a location of its own."""
    uri = resolve_uri(None)
    with connected(uri) as store:
        run = store.run(run_id) if run_id else None
        location = run.info.artifact_uri if run else store.artifact_location(experiment)
    if (folder := _local_folder(location)) and not _is_provided(folder):
        raise ConfigError(
            f"tracking.uri={without_credentials(uri)} would keep this job's checkpoints in {folder}, on the "
            "cluster's node, where they are lost with it. Give an MLflow server that was started with "
            f"--artifacts-destination, or a tracking.experiment other than {experiment} whose artifact "
            "location is a bucket, or a folder that the nodes have mounted."
        )


def _local_folder(location: str) -> Path | None:
    parts = urlsplit(location)
    return Path(unquote(parts.path)).absolute() if parts.scheme in ("", "file") else None


def _is_provided(folder: Path) -> bool:
    """A folder that is there before the job, such as a shared mount, was put there to be used."""
    if folder.is_relative_to(Path.cwd()) or _RAY_WORKING_FOLDERS in folder.parts:
        return False
    # A server gives each experiment a subfolder, named by its id, and makes it at the first upload.
    return folder.is_dir() or (folder.name.isdigit() and folder.parent.is_dir())
