"""`tracking.tensorboard=true`: a run's curves as TensorBoard's event file."""

from collections.abc import Mapping

from rlops.runs.folder import RunFolder
from rlops.runs.points import read_points
from rlops.tracking.tracker import Tracker

_FLUSH_S = 10


class TensorBoardCurves:
    """One file holds all that metrics.jsonl does, so a resumed run repeats no step and lacks none."""

    def __init__(self, folder: RunFolder, tracker: Tracker) -> None:
        from tensorboardX import SummaryWriter

        self._folder, self._tracker = folder, tracker
        for earlier in list(folder.tensorboard.glob("events.*")):
            earlier.unlink()
            tracker.remove_artifact(earlier)
        self._writer = SummaryWriter(str(folder.tensorboard), flush_secs=_FLUSH_S)
        for env_steps, point in read_points(folder.metrics).items():
            self.add(point, env_steps)

    def add(self, point: Mapping[str, float], env_steps: int) -> None:
        for name, value in point.items():
            self._writer.add_scalar(name, value, env_steps)

    def close(self) -> None:
        self._writer.close()
        for file in self._folder.tensorboard.glob("events.*"):
            self._tracker.log_artifact(file)
