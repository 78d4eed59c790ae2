"""The training workloads. All contenders get the same env, network, batch and number of updates."""

from dataclasses import dataclass

LR, GAMMA, LAMBDA, CLIP, VF_COEFF, GRAD_CLIP = 1e-3, 0.99, 0.95, 0.2, 0.5, 0.5


@dataclass(frozen=True)
class Workload:
    """An env and the sizes of PPO's batch. The network is 64x64 tanh, with a separate value network."""

    title: str
    env: tuple[str, ...]
    """As rlops's overrides."""
    slots: int
    steps: int
    minibatch: int
    epochs: int = 4

    @property
    def batch(self):
        return self.slots * self.steps

    def overrides(self, workers=1):
        algo = {"train_batch_size": self.batch, "minibatch_size": self.minibatch, "num_epochs": self.epochs}
        algo |= {"lr": LR, "gamma": GAMMA, "lambda_": LAMBDA, "clip_param": CLIP}
        algo |= {"vf_loss_coeff": VF_COEFF, "grad_clip": GRAD_CLIP}
        # The peers normalise nothing.
        algo["normalize_rewards"] = "false"
        layout = ["env.normalize_obs=false", f"parallel.envs_per_worker={self.slots // workers}"]
        if workers > 1:
            layout += ["parallel=workers", f"parallel.workers={workers}"]
        return [*self.env, *layout, *(f"algo.{key}={value}" for key, value in algo.items())]


def target(name):
    return f"env.target=benchmarks.envs:{name}"


NETWORK_ENV = ("env=batched", target("NetworkEnv"), "env.model.target=benchmarks.envs:dynamics")
PLAIN_ENV = ("env=single", "env.id=CartPole-v1")
WORKLOADS = {
    "batched": Workload("Batched CartPole", ("env=batched", target("CartPoles")), 256, 32, 2048),
    "network": Workload("DNN env", NETWORK_ENV, 256, 32, 2048),
    "plain": Workload("16 plain CartPole envs", PLAIN_ENV, 16, 128, 256),
    "agents": Workload("Two agents, two policies", ("env=multi_agent",), 64, 64, 1024),
    "defaults": Workload("CartPole-v1 with rlops's defaults", PLAIN_ENV, 8, 256, 256, epochs=10),
}
