import pytest
import torch
from torch import distributions as reference

from rlops.sampling.distributions import Categorical, EpsilonGreedy, Gaussian, MultiCategorical, apply_mask


def seeded():
    return torch.Generator().manual_seed(0)


def normal(inputs):
    return reference.Independent(reference.Normal(inputs[..., :3], inputs[..., 3:].exp()), 1)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (Categorical(6), lambda inputs: reference.Categorical(logits=inputs)),
        (Gaussian(3), normal),
        (
            MultiCategorical([3, 3]),
            lambda inputs: reference.Independent(
                reference.Categorical(logits=inputs.unflatten(-1, (2, 3))), 1
            ),
        ),
    ],
)
@pytest.mark.parametrize("shape", [(9,), (4, 5)])
def test_scores_equal_those_of_torch(ours, theirs, shape):
    inputs, old = torch.randn(2, *shape, 6, generator=seeded())
    actions = ours.sample(inputs, seeded())
    logp, entropy = ours.logp_and_entropy(inputs, actions)
    torch.testing.assert_close(logp, theirs(inputs).log_prob(actions))
    torch.testing.assert_close(entropy, theirs(inputs).entropy())
    torch.testing.assert_close(ours.kl(old, inputs), reference.kl_divergence(theirs(old), theirs(inputs)))


@pytest.mark.parametrize(
    "distribution, expected",
    [(Categorical(4), [1 / 7, 2 / 7, 0, 4 / 7]), (EpsilonGreedy(4), [0.1, 0.1, 0, 0.8])],
)
def test_samples_follow_the_probabilities_and_the_mask(distribution, expected):
    inputs = apply_mask(torch.tensor([1.0, 2, 9, 4]).log(), torch.tensor([True, True, False, True]))
    epsilon = {"epsilon": 0.3} if isinstance(distribution, EpsilonGreedy) else {}
    shares = distribution.sample(inputs.expand(40_000, 4), seeded(), **epsilon).bincount() / 40_000
    assert shares.tolist() == pytest.approx(expected, abs=0.01)
    assert shares[2] == 0


def test_gaussian_samples_have_the_given_mean_and_spread():
    spread, mean = torch.std_mean(Gaussian(1).sample(torch.tensor([3.0, -1]).expand(40_000, 2), seeded()))
    assert (mean, spread) == pytest.approx((3, 0.3679), abs=0.01)
