"""TD3 (Fujimoto et al., 2018), with networks, exploration and an update order of its own.

rlops launch algo=examples/td3.py:TD3 env.id=Pendulum-v1 stop.env_steps=8000
"""

import copy

import torch
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn

import rlops


def dense(inputs, hidden, outputs):
    layers = []
    for width in hidden:
        layers += [nn.Linear(inputs, width), nn.ReLU()]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class Networks(TorchRLModule):
    """An actor and two critics. Observations come normalised, and actions lie between -1 and 1."""

    def setup(self):
        size, actions = torch.Size(self.observation_space.shape).numel(), self.action_space.shape[0]
        hidden = self.model_config["fcnet_hiddens"]  # policy.hidden
        self.actor = dense(size, hidden, actions)
        self.critics = nn.ModuleList(dense(size + actions, hidden, 1) for _ in range(2))

    def _forward(self, batch, **kwargs):
        return {"actions": self.act(batch["obs"])}

    def act(self, obs):
        return self.actor(obs.flatten(1)).tanh()

    def q(self, index, obs, actions):
        return self.critics[index](torch.cat([obs.flatten(1), actions], dim=1))[:, 0]


class TD3(rlops.OffPolicyAlgorithm):
    module_class = Networks

    exploration_noise: float = 0.1
    target_noise: float = 0.2
    noise_clip: float = 0.5
    policy_delay: int = 2
    tau: float = 0.005

    def explore(self, outputs, generator):
        """On the workers: uniform actions until learning starts, and then the actor's with noise."""
        if self.env_steps < self.num_steps_sampled_before_learning_starts:
            return torch.empty_like(outputs).uniform_(-1, 1, generator=generator)
        noise = torch.empty_like(outputs).normal_(0, self.exploration_noise, generator=generator)
        return (outputs + noise).clamp(-1, 1)

    def setup(self, module):
        """All that is kept on self is checkpointed."""
        self.lagging = copy.deepcopy(module).requires_grad_(False)
        self.actor_optimizer = self.adam(module.actor.parameters())
        self.critic_optimizer = self.adam(module.critics.parameters())
        self.updates = 0

    def loss(self, module, batch, outputs):
        """The critics learn from the lower of the two target critics, at a smoothed next action."""
        with torch.no_grad():
            noise = self.target_noise * torch.randn_like(batch["actions"])
            noise = noise.clamp(-self.noise_clip, self.noise_clip)
            following = (self.lagging.act(batch["new_obs"]) + noise).clamp(-1, 1)
            value = torch.minimum(*(self.lagging.q(index, batch["new_obs"], following) for index in (0, 1)))
            targets = batch["rewards"] + self.gamma ** batch["n_step"] * ~batch["terminateds"] * value
        errors = [module.q(index, batch["obs"], batch["actions"]) - targets for index in (0, 1)]
        return {"q_loss": errors[0].square() + errors[1].square()}

    def actor_loss(self, module, batch, outputs):
        return {"policy_loss": -module.q(0, batch["obs"], outputs["actions"])}

    def update(self, module, batch):
        self.step(batch, self.critic_optimizer)
        self.updates += 1
        if self.updates % self.policy_delay == 0:
            self.step(batch, self.actor_optimizer, loss=self.actor_loss)
            self.move_target(self.lagging, module, self.tau)
