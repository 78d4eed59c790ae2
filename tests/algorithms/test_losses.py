"""The three ways to add a loss, a network's weights from a file, and an algorithm of the user's own."""

import re

import pytest
import torch
from ray import cloudpickle
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.core.rl_module.apis import SelfSupervisedLossAPI

import rlops
from rlops.config.loading import load_config
from rlops.errors import ConfigError
from rlops.models.modules import FAMILIES
from rlops.rllib.settings import users_learner
from tests.algorithms.rigs import job_of
from tests.commands import ROOT, TINY, Command, points_of, result_of, train
from tests.sampling.rigs import zoo

ON_POLICY = ("algo.train_batch_size=256", "algo.minibatch_size=128", "algo.num_epochs=2")
REPLAY = ("algo.num_steps_sampled_before_learning_starts=0", "algo.training_intensity=8")
CASES = {
    "ppo": ("ppo", *ON_POLICY, "algo.kl_coeff=0.2"),
    "ppo, two LSTMs": ("ppo", *ON_POLICY, "env=multi_agent", "policy=lstm"),
    "ppo, masks": ("ppo", *ON_POLICY, zoo("Picky")),
    "appo": ("appo", *ON_POLICY),
    "appo, two LSTMs": ("appo", *ON_POLICY, "env=multi_agent", "policy=lstm"),
    "dqn, two agents": ("dqn", *REPLAY, "env=multi_agent"),
    "dqn, plain, masks": ("dqn", *REPLAY, zoo("Picky"), "algo.dueling=false", "algo.double_q=false"),
    # The module below extends RLlib's, so it has those shapes.
    "sac": ("sac", *REPLAY, "env.id=Pendulum-v1", "policy.architecture=rllib"),
}


def decay(module, batch, outputs):
    assert (
        batch["new_obs"].shape == batch["obs"].shape and batch["rewards"].shape == batch["terminateds"].shape
    )
    return 100 * sum(each.square().sum() for each in module.parameters() if each.requires_grad)


def nothing(module, batch, outputs):
    return 0 * decay(module, batch, outputs)


def one_per_real_row(module, batch, outputs):
    return outputs["action_dist_inputs"].sum(-1) * 0 + batch["loss_mask"].where(batch["loss_mask"], -99)


def forgets_to_return(module, batch, outputs):
    pass


class DecayLearner:
    def compute_loss_for_module(self, *, module_id, config, batch, fwd_out):
        usual = super().compute_loss_for_module(
            module_id=module_id, config=config, batch=batch, fwd_out=fwd_out
        )
        extra = decay(self.module[module_id], batch, fwd_out)
        self.metrics.log_value((module_id, "decay"), extra, window=1)
        return usual + extra


class DecayModule(SelfSupervisedLossAPI):
    def compute_self_supervised_loss(self, *, learner, module_id, config, batch, fwd_out):
        usual = learner.compute_loss_for_module(
            module_id=module_id, config=config, batch=batch, fwd_out=fwd_out
        )
        extra = decay(self, batch, fwd_out)
        learner.metrics.log_value((module_id, "decay"), extra, window=1)
        return usual + extra


STOCK = {"ppo": PPOTorchLearner, "appo": APPOTorchLearner, "dqn": DQNTorchLearner, "sac": SACTorchLearner}
for name, stock in STOCK.items():
    globals()[f"{name}_learner"] = type(f"{name}_learner", (DecayLearner, stock), {})
    globals()[f"{name}_module"] = type(f"{name}_module", (DecayModule, FAMILIES[name].default), {})


class Clipping(PPOTorchLearner):
    def postprocess_gradients(self, gradients):
        return gradients


def trained(folder, *args, start=None):
    """All weights after one iteration, and its curves."""
    with job_of(folder, *args) as job:
        for name, module in job.modules.items():
            # A user's module starts from other weights than a default one.
            if start:
                module.load_state_dict(start[name])
        job.adopt_edits()
        first = {
            name: {key: each.clone() for key, each in module.state_dict().items()}
            for name, module in job.modules.items()
        }
        curves = job.iterate()
        weights = [
            torch.tensor(each).flatten()
            for policy in job.policies.policies.values()
            for each in policy.weights.values()
        ]
        return torch.cat(weights), curves, first


@pytest.mark.parametrize("case", CASES)
def test_a_function_a_learner_and_a_module_add_the_same_loss(tmp_path, case):
    algo, *args = CASES[case]
    # `auto` would normalise for the function and the learner, and not for a user's module.
    args = (f"algo={algo}", *args, "env.normalize_obs=false", "algo.normalize_rewards=false")
    plain, plain_curves, start = trained(tmp_path, *args)
    unchanged, curves, _ = trained(tmp_path, *args, f"+algo.losses.nothing={__name__}:nothing")
    torch.testing.assert_close(unchanged, plain, rtol=0, atol=2e-4)
    learning = [key for key in plain_curves if key.startswith("learner/")]
    assert [curves[key] for key in learning] == pytest.approx(
        [plain_curves[key] for key in learning], rel=0.01, abs=1e-4
    )

    ways = (
        f"+algo.losses.decay={__name__}:decay",
        f"algo.learner={__name__}:{algo}_learner",
        f"policy.target={__name__}:{algo}_module",
    )
    results = [trained(tmp_path, *args, way, start=start) for way in ways]
    for weights, curves, _ in results:
        assert weights.abs().sum() < plain.abs().sum() - 0.001 * len(plain) / 2
        torch.testing.assert_close(weights, results[0][0], rtol=0, atol=2e-4)
        for prefix in ("learner/red", "learner/blue") if "env=multi_agent" in args else ("learner",):
            assert curves[f"{prefix}/decay"] > 100


def test_a_learner_made_by_a_factory_travels_with_its_file_and_no_part_of_python():
    assert globals()["ppo_learner"].__module__ == "abc"
    users_learner(load_config([f"algo.learner={__name__}:ppo_learner"]))
    by_value = cloudpickle.list_registry_pickle_by_value()
    assert __name__ in by_value and "abc" not in by_value


def test_a_loss_per_row_leaves_out_the_padding_of_sequences(tmp_path):
    loss = f"+algo.losses.one={__name__}:one_per_real_row"
    assert trained(tmp_path, *ON_POLICY, "policy=lstm", loss)[1]["learner/one"] == 1


@pytest.mark.parametrize(
    "args, message",
    [
        ([f"algo.learner={__name__}:dqn_learner"], "subclass RLlib's PPOTorchLearner"),
        ([f"algo.learner={__name__}:Clipping"], "overrides postprocess_gradients"),
        ([f"+algo.losses.entropy={__name__}:decay"], "would hide the curve learner/entropy"),
        ([f"+algo.losses.mine={__name__}:decay", "sampler=rllib"], "Use sampler=array"),
        ([f"+algo.losses.mine={__name__}:forgets_to_return"], "The loss mine returned NoneType"),
        (["+algo.losses.mine=nowhere.py:loss"], "algo.losses.mine=nowhere.py:loss: there is no file"),
        ([f"algo={__name__}:Clipping"], "Subclass rlops.OnPolicyAlgorithm"),
        ([f"algo={__name__}:Unfinished"], r"needs the methods batch\(rollout\) and loss"),
        ([f"algo={__name__}:Unfinished", "algo.sise=2"], "Did you mean algo.size"),
        ([f"algo={__name__}:Unfinished", "algo.size=big"], "algo.size=big"),
        ([f"algo={__name__}:Unfinished", "algo.clip_param=1"], "Unknown key algo.clip_param"),
    ],
)
def test_refusals(tmp_path, args, message):
    with pytest.raises(ConfigError, match=message):
        trained(tmp_path, *args)


class Unfinished(rlops.OnPolicyAlgorithm):
    size: int = 1
    lr = 0.5


def test_a_new_default_for_an_inherited_key_counts_and_is_still_checked():
    assert load_config([f"algo={__name__}:Unfinished"]).algo.lr == 0.5
    with pytest.raises(ConfigError, match=r"algo\.lr=-1"):
        load_config([f"algo={__name__}:Unfinished", "algo.lr=-1"])


@pytest.fixture
def a2c(tmp_path):
    code = re.search(r"```python\n(# a2c\.py\n.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.S)[1]
    (tmp_path / "a2c.py").write_text(code)
    return f"algo={tmp_path / 'a2c.py'}:A2C"


def test_the_manuals_algorithm_learns_cartpole(tmp_path, a2c):
    with job_of(tmp_path, a2c, "stop.return_mean=200", "stop.env_steps=200000") as job:
        assert job.train() >= 200


def test_the_manuals_algorithm_runs_on_workers_with_lstms_resumes_and_acts_without_its_file(tmp_path, a2c):
    assert load_config([a2c, "algo.entropy_coeff=0.5"]).algo.entropy_coeff == 0.5
    train(tmp_path, a2c, *TINY, "algo.lr=0.5e-3", "env=multi_agent", "policy=lstm", "parallel=workers")
    resume = (f"resume={tmp_path / 'run'}", "stop.env_steps=1024", "parallel=vector")
    (tmp_path / "a2c.py").rename(tmp_path / "moved.py")
    assert "algo.target" in train(tmp_path, *resume, code=2).stderr
    Command("evaluate", tmp_path, "run=run", "episodes=2").wait()
    train(tmp_path, *resume, "algo=moved.py:A2C")
    assert result_of(tmp_path)["env_steps"] >= 1024
    assert points_of(tmp_path)[-1]["learner/red/lr"] == pytest.approx(0.5e-3)


def test_a_policy_starts_from_a_file_of_weights(tmp_path, capsys):
    file = tmp_path / "weights.pt"
    load = f"+policies.agent.load={file}"
    torch.save({"pi.net.mlp.0.bias": torch.tensor([50.0, -50.0], dtype=torch.float64)}, file)
    with job_of(tmp_path, *ON_POLICY, load) as job:
        assert job.iterate()["return_mean"] < 11
        whole = job.modules["agent"].state_dict()
    assert "leaves out encoder.actor_encoder" in capsys.readouterr().err
    torch.save(whole, file)
    with job_of(tmp_path, load, "seed=1") as job:
        torch.testing.assert_close(job.modules["agent"].state_dict(), whole)

    for content, message in [
        ({"pi.net.mlp.0.bias": torch.zeros(3)}, r"has pi.net.mlp.0.bias \[3\].*pi.net.mlp.0.bias \[2\]"),
        ({"head.weight": torch.zeros(2)}, "has head.weight"),
        (torch.nn.Linear(1, 1), r"torch.save\(module.state_dict\(\), path\)"),
    ]:
        torch.save(content, file)
        with pytest.raises(ConfigError, match=message), job_of(tmp_path, load):
            pass
