"""From transitions to the columns that each kind of learner takes. It runs on the workers, in bulk."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlops.sampling.columns import Columns
from rlops.sampling.distributions import Scored
from rlops.sampling.policy import Policy
from rlops.sampling.transitions import Transitions, estimate_advantages

VTRACE_STEPS = 32
"""How far V-trace looks ahead for a policy without memory."""

# So likely under the behaviour policy that V-trace gives the step no weight, and takes its value as it is.
_BOOTSTRAP_LOGP = 50.0


@dataclass(frozen=True)
class Recipe:
    algo: str
    gamma: float
    reward_scale: float = 1
    lambda_: float = 1
    n_step: int = 1
    max_seq_len: int | None = None
    """Of a policy with memory."""


@torch.no_grad()
def make_batch(transitions: Transitions, policy: Policy, recipe: Recipe) -> Columns:
    make = {"ppo": _ppo_batch, "appo": _vtrace_batch}.get(recipe.algo, _replay_batch)
    return make(transitions, policy, recipe)


def _on_policy_rows(transitions: Transitions, policy: Policy) -> Columns:
    rows = transitions.rows
    assert isinstance(policy.distribution, Scored)
    logp, _ = policy.distribution.logp_and_entropy(rows["action_dist_inputs"], rows["actions"])
    kept = {name: rows[name] for name in ("actions", "action_mask") if name in rows}
    return kept | {"obs": policy.normalize(rows["obs"]), "action_logp": logp}


def _ppo_batch(transitions: Transitions, policy: Policy, recipe: Recipe) -> Columns:
    """[R, ...], or [B, max_seq_len, ...] for a policy with memory."""
    rows, last, ends = transitions.rows, transitions.last, transitions.ends
    batch = _on_policy_rows(transitions, policy)
    values = _values(policy, batch["obs"], rows.get("state"))
    end_values = _values(policy, policy.normalize(ends["next_obs"]), ends.get("next_state"))
    end_values = end_values.masked_fill(rows["terminateds"][last], 0)
    rewards = rows["rewards"] * recipe.reward_scale
    advantages = estimate_advantages(rewards, values, last, end_values, recipe.gamma, recipe.lambda_)
    batch |= {"advantages": advantages, "value_targets": advantages + values}
    batch["action_dist_inputs"] = rows["action_dist_inputs"]
    if "state" in rows:
        assert recipe.max_seq_len
        return _Sequences(transitions, recipe.max_seq_len).pad(batch, recipe.max_seq_len)
    return batch


def _values(policy: Policy, obs: Tensor, state: Tensor | None) -> Tensor:
    """In blocks, so that the activations stay in the cache however large the batch is."""
    blocks = obs.split(2048)
    states = [None] * len(blocks) if state is None else state.split(2048)
    return torch.cat(list(map(policy.network.values, blocks, states)))


def _vtrace_batch(transitions: Transitions, policy: Policy, recipe: Recipe) -> Columns:
    """[B, steps + 1, ...]. After each sequence comes the observation that it bootstraps from."""
    steps = recipe.max_seq_len or VTRACE_STEPS
    rows = _on_policy_rows(transitions, policy)
    rows["rewards"] = transitions.rows["rewards"] * recipe.reward_scale
    rows["terminateds"] = transitions.rows["terminateds"]
    sequences = _Sequences(transitions, steps)
    batch = sequences.pad(rows, steps + 1)
    lengths = batch["loss_mask"].sum(dim=1)
    following = transitions.following("obs", sequences.first_rows + lengths - 1)
    batch["obs"][torch.arange(len(lengths), device=lengths.device), lengths] = policy.normalize(following)
    batch["action_logp"].masked_fill_(~batch["loss_mask"], _BOOTSTRAP_LOGP)
    return batch


def _replay_batch(transitions: Transitions, policy: Policy, recipe: Recipe) -> Columns:
    """[R, ...]. Observations stay raw, since the statistics go on changing while they wait in the buffer."""
    rows = transitions.rows
    spans = transitions.remaining().clamp(max=recipe.n_step)
    final = torch.arange(len(spans), device=spans.device) + spans - 1
    rewards = torch.zeros_like(rows["rewards"])
    for ahead in range(recipe.n_step):
        rewards += recipe.gamma**ahead * rows["rewards"].roll(-ahead) * (ahead < spans)
    batch = {
        "obs": rows["obs"],
        "actions": rows["actions"],
        "rewards": rewards * recipe.reward_scale,
        "n_step": spans,
        "terminateds": rows["terminateds"][final],
        "new_obs": transitions.following("obs", final),
    }
    if "action_mask" in rows:
        batch["next_action_mask"] = transitions.following("action_mask", final)
    return batch


class _Sequences:
    """Pieces cut into sequences of at most `steps` rows."""

    def __init__(self, transitions: Transitions, steps: int) -> None:
        self._place = transitions.positions() % steps
        self._sequence = (self._place == 0).cumsum(0) - 1
        self.first_rows = (self._place == 0).nonzero()[:, 0]
        self._state = transitions.rows.get("state")

    def pad(self, rows: Columns, width: int) -> Columns:
        """Adds loss_mask, and each sequence's first state."""
        padded = {}
        for name, values in (rows | {"loss_mask": torch.ones_like(self._place, dtype=torch.bool)}).items():
            padded[name] = values.new_full(
                (len(self.first_rows), width, *values.shape[1:]), name == "action_mask"
            )
            padded[name][self._sequence, self._place] = values
        if self._state is not None:
            padded["state"] = self._state[self.first_rows]
        return padded
