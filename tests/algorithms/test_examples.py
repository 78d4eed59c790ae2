"""The three algorithms in examples/: each learns, resumes whole, evaluates, exports and runs on workers."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from ray.rllib.core.rl_module.rl_module import RLModule
from torch.utils._pytree import tree_leaves

import rlops
from rlops.learning.group import read_learner_file
from rlops.runs import checkpoints
from rlops.runs.folder import RunFolder
from tests.algorithms.rigs import job_of
from tests.commands import ROOT, TINY, result_of, train

EXAMPLES = ROOT / "examples"
TD3 = f"algo={EXAMPLES}/td3.py:TD3", "env.id=Pendulum-v1"
RND = f"algo={EXAMPLES}/rnd.py:RND"
CORRIDOR = f"env.target={EXAMPLES}/rnd.py:Corridor"
DUAL_CLIP = f"algo={EXAMPLES}/dual_clip.py:DualClip"
QUICK = {
    "td3": (*TD3, "algo.num_steps_sampled_before_learning_starts=128", "algo.training_intensity=16"),
    "rnd": (RND, *TINY),
    "dualclip": (DUAL_CLIP, *TINY),
}


@pytest.mark.slow
def test_td3_learns_pendulum(project):
    run = rlops.train(*TD3, "stop.env_steps=8000")
    # Random actions score about -1,200.
    assert run.evaluate(episodes=10)["return_mean"] > -400


@pytest.mark.slow
def test_the_bonus_finds_a_reward_that_plain_ppo_does_not_and_the_policy_keeps_it(tmp_path):
    """With a unit of reward that followed the rare reward's return, the score fell back to 0."""

    def score(algo):
        with job_of(tmp_path, algo, CORRIDOR, "stop.env_steps=40000") as job:
            return job.train()

    assert score(RND) > 0.95 and score("algo=ppo") < 0.05


@pytest.mark.slow
def test_dual_clipping_learns_cartpole_and_bounds_the_objective(tmp_path):
    with job_of(tmp_path, DUAL_CLIP, "stop.return_mean=150", "stop.env_steps=60000") as job:
        ratios, advantages = torch.tensor([10.0, 10.0, 2.0]), torch.tensor([-1.0, 1.0, -1.0])
        assert job.learner.algorithm.surrogate(ratios, advantages).tolist() == pytest.approx([-3, 1.2, -2])
        assert job.train() >= 150


@pytest.mark.parametrize("name", QUICK)
def test_it_resumes_whole_evaluates_and_exports(project, name):
    first = rlops.train(*QUICK[name], "stop.env_steps=512")
    saved = read_learner_file(checkpoints.find(RunFolder(first.dir)).path)["agent"]
    found = []

    class Note(rlops.Callback):
        def on_start(self, trainer):
            found.append(trainer.learners.state()["agent"])

    run = rlops.train(f"resume={first.dir}", "stop.env_steps=768", callbacks=[Note])
    for part in ("state", "optimizers"):
        np.testing.assert_equal(
            *([np.asarray(each) for each in tree_leaves(one[part])] for one in (found[0], saved))
        )
    kept = {
        "td3": {"lagging", "updates"},
        "rnd": {"random", "predictor", "spread"},
        "dualclip": {"kl_weight"},
    }
    assert saved["state"].keys() >= kept[name] and all(saved["optimizers"].values())
    assert run.result["env_steps"] == 768 and np.isfinite(run.evaluate(episodes=2)["return_mean"])

    folder = run.export(formats=["onnx", "rllib"])
    description = json.loads((folder / "export.json").read_text())["policies"]["agent"]
    assert description["algo"] == name
    obs = np.random.default_rng(0).uniform(-3, 3, 3 if name == "td3" else 4).astype(np.float32)
    session = onnxruntime.InferenceSession(folder / description["files"]["onnx"])
    (action, *_) = session.run(None, {description["inputs"][0]["name"]: obs[None]})
    np.testing.assert_allclose(action[0], run.policy().act(obs), atol=1e-5)
    if name == "td3":
        module = RLModule.from_checkpoint(str(folder / description["files"]["rllib"]))
        scaled = 2 * module.forward_inference({"obs": torch.tensor(obs[None])})["actions"]
        np.testing.assert_allclose(scaled.detach(), action, atol=1e-5)


@pytest.mark.parametrize(
    "name, where", [("td3", "workers algo.num_learners=1"), ("rnd", "data_parallel"), ("dualclip", "workers")]
)
def test_it_runs_on_workers(tmp_path, name, where):
    train(tmp_path, *QUICK[name], *f"parallel={where} parallel.workers=2 stop.env_steps=512".split())
    state = read_learner_file(checkpoints.find(RunFolder(tmp_path / "run")).path)["agent"]
    assert result_of(tmp_path)["env_steps"] == 512 and all(state["optimizers"].values())
