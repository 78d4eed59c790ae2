"""A Trainer in this process, with no tracking and no checkpoints."""

from contextlib import ExitStack, contextmanager

import torch

from rlops import Callback
from rlops.config.loading import load_config
from rlops.plan.model import Capacity, Node
from rlops.plan.planner import make_plan
from rlops.processes.host import Host
from rlops.runs.folder import RunFolder
from rlops.training.callbacks import TaskScheduling
from rlops.training.trainer import Trainer


class Once(Callback):
    def on_iteration(self, trainer, metrics):
        trainer.stop()


class BareTrainer(Trainer):
    def iterate(self):
        """One iteration's curves."""
        self.stop_reason = None
        self.fit([TaskScheduling(), Once()])
        return self.metrics

    def train(self):
        """The mean return at the config's stop."""
        self.stop_reason = self.progress.stop_reached()
        self.fit([TaskScheduling()])
        return self.progress.returns.mean

    @property
    def learner(self):
        return next(iter(self.learners.learner.policies.values()))

    def batch(self, policy="agent"):
        batch = self.workers.sample(self.policies, 0, None).batches[policy]
        return batch | {"weights": torch.ones(len(batch["obs"]))} if "n_step" in batch else batch


@contextmanager
def trainer_of(config, plan, folder):
    with ExitStack() as cleanup:
        yield BareTrainer(config, plan, RunFolder(folder), Host(), cleanup)


def job_of(folder, *args):
    config = load_config(list(args))
    return trainer_of(config, make_plan(config, Capacity((Node(1),))), folder)
