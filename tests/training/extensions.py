"""What users add to a run, in a file that the config can name."""

import os

import gymnasium
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback

import rlops


class Count(rlops.Callback):
    seen = 0

    def on_iteration(self, trainer, metrics):
        self.seen += 1
        trainer.log({"seen": self.seen})

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class OnResult(RLlibCallback):
    def on_train_result(self, *, algorithm, metrics_logger, result, **kwargs):
        result["in_result"] = result["env_runners"]["episode_return_mean"]
        metrics_logger.log_value("in_logger", 2.0)
        result["modules"] = len(algorithm.get_weights()) * hasattr(algorithm.get_module(), "forward_train")


class OnEpisode(OnResult):
    def on_episode_end(self, *, episode, metrics_logger, **kwargs):
        metrics_logger.log_value("num_wins", float(episode.get_infos(-1)["is_success"]), window=100)


class Logging(PPOTorchLearner):
    def compute_loss_for_module(self, *, module_id, **arguments):
        self.metrics.log_value((module_id, "seven"), 7.0, window=1)
        return super().compute_loss_for_module(module_id=module_id, **arguments)


class Winner(gymnasium.Wrapper):
    bonus = 0

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def set_bonus(self, bonus):
        self.bonus = bonus

    def process_id(self):
        return os.getpid()

    def get_bonus(self):
        return self.bonus

    def step(self, action):
        return *self.env.step(action)[:4], {"is_success": True}
