"""PPO with a bonus for new observations, by random network distillation (Burda et al., 2019).

rlops launch algo=examples/rnd.py:RND env.target=examples/rnd.py:Corridor stop.env_steps=50000
"""

import gymnasium
import torch
from torch import nn

import rlops


def features(inputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 32))


class RND(rlops.PPO):
    bonus_weight: float = 0.1

    def setup(self, module):
        """All that is kept on self is checkpointed."""
        super().setup(module)
        self.shape = module.observation_space.shape
        self.random = features(torch.Size(self.shape).numel()).requires_grad_(False)
        self.predictor = features(torch.Size(self.shape).numel())
        # With an optimiser of its own, the predictor's gradient is clipped apart from the policy's.
        self.predictor_optimizer = self.adam(self.predictor.parameters())
        self.spread = torch.tensor(1e-8)

    def surprise(self, batch):
        """How badly the predictor knows the fixed random network at each next observation."""
        obs = batch["new_obs"].flatten(-len(self.shape))
        return (self.predictor(obs) - self.random(obs)).square().mean(-1)

    def bonus(self, module, batch):
        """Centred, since a bonus that is always positive would pay for not ending the episode."""
        surprise = self.surprise(batch)
        ((mean, spread),) = self.mean_and_std(surprise[batch.get("loss_mask", ...)])
        # The widest so far, so that the bonus fades as the predictor learns.
        self.spread = self.spread.maximum(spread)
        return self.bonus_weight * (surprise - mean) / self.spread

    def loss(self, module, batch, outputs):
        return super().loss(module, batch, outputs) | {"predictor_loss": self.surprise(batch)}


class Corridor(gymnasium.Env):
    """The only reward lies at the far end. Of the four actions, one leads on and three lead back."""

    observation_space = gymnasium.spaces.Discrete(20)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.steps = 0
        return self.place, {}

    def step(self, action):
        self.place = self.place + 1 if action == self.place % 4 else max(0, self.place - 1)
        self.steps += 1
        is_out = self.place == self.observation_space.n - 1
        return self.place, float(is_out), bool(is_out), self.steps == 40, {}
