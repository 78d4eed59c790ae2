"""RLlib's PPO as it comes."""

import os

import gymnasium
import numpy as np
import ray
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from ray.rllib.algorithms.ppo import PPOConfig
from ray.tune.utils import flatten_dict

from benchmarks import workloads as settings
from benchmarks.peers import Batch, Points, arguments
from benchmarks.tag import TagEnv


class NextStepVector(VectorEnv):
    """A benchmark's batched env as a `VectorEnv`, in the autoreset mode that RLlib assumes."""

    def __init__(self, workload, num_envs, **_):
        self.batch, self.num_envs = Batch(workload, num_envs), num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = self.batch.env.observation_space
        self.single_action_space = self.batch.env.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.done = np.zeros(self.num_envs, bool)
        return self.batch.reset(np.arange(self.num_envs)), {}

    def step(self, actions):
        obs, rewards, terminated, truncated = self.batch.step(np.asarray(actions, np.int64))
        live = ~self.done
        obs[self.done] = self.batch.reset(np.flatnonzero(self.done))
        self.done = (terminated | truncated) & live
        return obs, rewards * live, terminated & live, truncated & live, {}


class OneSlot(gymnasium.Env):
    """A benchmark's batched env with one slot, as a Gymnasium `Env`."""

    def __init__(self, config):
        self.batch = Batch(config["workload"], 1)
        self.observation_space, self.action_space = (
            self.batch.env.observation_space,
            self.batch.env.action_space,
        )

    def reset(self, *, seed=None, options=None):
        return self.batch.reset(np.arange(1))[0], {}

    def step(self, action):
        return *(each[0] for each in self.batch.step(np.array([action], np.int64))), {}


def configure(given, workload):
    slots = workload.slots // max(1, given.workers)
    config = PPOConfig().env_runners(num_env_runners=given.workers, num_envs_per_env_runner=slots)
    config.rl_module(
        model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False}
    )
    config.debugging(seed=given.seed, log_sys_usage=False).training(
        train_batch_size_per_learner=workload.batch,
        minibatch_size=workload.minibatch,
        num_epochs=workload.epochs,
        lr=settings.LR,
        gamma=settings.GAMMA,
        lambda_=settings.LAMBDA,
        clip_param=settings.CLIP,
        vf_loss_coeff=settings.VF_COEFF,
        vf_clip_param=float("inf"),
        grad_clip=settings.GRAD_CLIP,
        use_kl_loss=False,
        kl_coeff=0.0,
    )
    if given.workload == "agents":
        config.multi_agent(policies={"red", "blue"}, policy_mapping_fn=lambda agent, *_, **__: agent)
        return config.environment(TagEnv)
    if workload.env == settings.PLAIN_ENV:
        return config.environment("CartPole-v1")
    if given.copies:
        return config.environment(OneSlot, env_config={"workload": given.workload})
    gymnasium.register("Benchmark-v0", vector_entry_point=NextStepVector, kwargs={"workload": given.workload})
    return config.environment("Benchmark-v0").env_runners(gym_env_vectorize_mode="vector_entry_point")


def main():
    given, workload = arguments()
    if given.mlflow:
        import mlflow

        mlflow.set_tracking_uri(given.mlflow)
        mlflow.start_run()
    ray.init(num_cpus=max(os.cpu_count(), given.workers), include_dashboard=False, log_to_driver=False)
    algorithm, points = configure(given, workload).build_algo(), Points(given.points)
    while True:
        result = algorithm.train()
        steps = int(result["num_env_steps_sampled_lifetime"])
        points.add(steps, float(result["env_runners"].get("episode_return_mean", 0)))
        if given.mlflow:
            losses = flatten_dict(result["learners"])
            mlflow.log_metrics(
                {key: float(value) for key, value in losses.items() if key.endswith("loss")}, steps
            )


if __name__ == "__main__":
    main()
