"""Trains, saves, evaluates and exports without tracking, whose start-up is most of a short run."""

import json
from statistics import fmean

import onnxruntime

import rlops
from rlops.deploy.exporting import write_policies
from tests.algorithms.rigs import job_of
from tests.evaluation.support import run_episodes, save_run


def guest(name, **kwargs):
    settings = (f"+env.kwargs.{key}={value}" for key, value in kwargs.items())
    return [f"env.target=tests.envs.guests:{name}", *settings]


class QuickRun:
    def __init__(self, folder, *args):
        with job_of(folder, *args, "watchdog.max_restarts=0") as trainer:
            trainer.train()
        self.metrics, self._config, self._policies = trainer.metrics, trainer.config, trainer.policies
        self.dir = save_run(folder / "run", self._config, self._policies)

    def policy(self, **options):
        return rlops.load_policy(self.dir, **options)

    def evaluated_return(self, episodes):
        return fmean(each.total for each in run_episodes(self._config, self._policies, episodes)[0])

    def exported(self):
        """The ONNX session, and the description in it."""
        write_policies(self._policies, self.dir, ["onnx"], self._config)
        session = onnxruntime.InferenceSession(self.dir / "policy.onnx")
        return session, json.loads(session.get_modelmeta().custom_metadata_map["rlops"])
