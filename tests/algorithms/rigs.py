"""A job's engine in this process, with no tracking and no Ray."""

from contextlib import contextmanager

from rlops.config.loading import load_config
from rlops.plan.model import Capacity, Node
from rlops.plan.planner import make_plan
from rlops.training.progress import Progress
from rlops.training.session import open_session
from rlops.training.signals import StopRequest


class Job:
    def __init__(self, config, engine):
        self.config, self.engine = config, engine
        self.progress = Progress(config, engine.policy_set)

    def iterate(self):
        steps = self.progress.env_steps
        iteration = self.engine.iterate(steps, self.progress.schedule.order(steps))
        self.progress.add(iteration, 1e-6)
        return iteration

    def train(self):
        """The mean return at the config's stop."""
        while not self.progress.stop_reached():
            self.iterate()
        return self.progress.returns.mean

    @property
    def learner(self):
        return self.engine.learner_group._learner

    def batch(self, policy="agent"):
        self.engine._request()
        return self.engine._runners.collect()[0].batches[policy]


@contextmanager
def job_of(folder, *args):
    config = load_config(list(args))
    with open_session(config, make_plan(config, Capacity((Node(1),))), folder, StopRequest()) as session:
        yield Job(config, session.engine)
