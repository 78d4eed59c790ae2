import pytest
import torch
from ray.rllib.utils.torch_utils import clip_gradients
from torch.nn.utils import parameters_to_vector

from rlops.learning.learner import UpdateRequest
from rlops.learning.outputs import ModuleOutputs
from tests.algorithms.rigs import job_of
from tests.sampling.rigs import zoo

SMALL = ("algo.train_batch_size=256", "algo.minibatch_size=128")
PENALTIES = ("algo.kl_coeff=0.3", "algo.entropy_coeff=0.02", "algo.vf_clip_param=10")


def unsettle(module):
    """So that ratios leave the clipping range."""
    random = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.15 * torch.randn(parameter.shape, generator=random)


def terms_of(learner, columns):
    batch, learner.curves.in_loss = learner.network.training_batch(columns), {}
    return learner.algorithm.loss(learner.module, batch, ModuleOutputs(learner.network, batch, {}))


STOCK = {
    name: f"algo={name} algo.learner=ray.rllib.algorithms.{name}.torch.{name}_torch_learner:"
    f"{name.upper()}TorchLearner"
    for name in ("ppo", "appo", "dqn", "sac")
}
ON_POLICY = " ".join(SMALL)
PPO, APPO, PENALISED = f"{STOCK['ppo']} {ON_POLICY}", f"{STOCK['appo']} {ON_POLICY}", " ".join(PENALTIES)


@pytest.mark.parametrize(
    "args",
    [
        PPO,
        f"{PPO} {PENALISED}",
        f"{PPO} policy.activation=relu policy.hidden=[8,16,8]",
        f"{PPO} env.id=Pendulum-v1 policy.activation=elu",
        f"{PPO} env.id=Pendulum-v1 {PENALISED}",
        f"{PPO} policy=lstm {PENALISED}",
        f"{PPO} policy=lstm env.id=Pendulum-v1",
        f"{PPO} policy=cnn {zoo('Spot')}",
        APPO,
        f"{APPO} env.id=Pendulum-v1 +algo.rllib.use_kl_loss=true +algo.rllib.vtrace_clip_rho_threshold=1.5",
        f"{APPO} policy=lstm +algo.rllib.vtrace_clip_pg_rho_threshold=0.8",
        f"{APPO} {zoo('Picky')}",
        f"{STOCK['dqn']} algo.n_step=3 +algo.rllib.td_error_loss_fn=huber",
        f"{STOCK['dqn']} policy=cnn {zoo('Spot')}",
        f"{STOCK['dqn']} algo.double_q=false algo.dueling=false {zoo('Picky')}",
        f"{STOCK['sac']} env.id=Pendulum-v1 algo.n_step=3",
        f"{STOCK['sac']} env.id=Pendulum-v1 algo.twin_q=false policy.layer_norm=true algo.q_loss=huber",
    ],
    ids=lambda args: " ".join(
        each for each in args.split() if "learner=" not in each and "_size" not in each
    ),
)
def test_each_loss_has_the_value_and_the_gradients_of_rllibs(tmp_path, args):
    with job_of(tmp_path, *args.split()) as job:
        learner, batch = job.learner, job.batch()
        unsettle(learner.module)
        if "weights" in batch:
            batch["weights"] = torch.rand(len(batch["rewards"]))
        groups = [group for each in learner.optimizers.values() for group in each.param_groups]
        parameters = [each for group in groups for each in group["params"] if each.requires_grad]
        results = []
        for loss in (learner.algorithm.loss, learner.main_loss):
            torch.manual_seed(0)
            total, _ = learner.objective(batch, loss)
            results.append([total, *torch.autograd.grad(total, parameters)])
        assert learner.main_loss != learner.algorithm.loss
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_sacs_one_backward_pass_gives_the_gradients_of_rllibs_four(tmp_path):
    with job_of(tmp_path, *STOCK["sac"].split(), "env.id=Pendulum-v1", "algo.q_loss=huber") as job:
        loss, _ = job.learner.objective(job.batch(), None)
        parameters = [
            each for one in job.learner.optimizers.values() for each in one.param_groups[0]["params"]
        ]
        ours = torch.autograd.grad(loss, parameters, retain_graph=True)
        job.learners.learner.rllib.compute_gradients({"policy_0": loss})
        torch.testing.assert_close(list(ours), [each.grad for each in parameters])


@pytest.mark.parametrize("args", [(), ("env.id=Pendulum-v1",), ("policy=lstm",)])
def test_a_lagging_batch_is_weighted_and_clipped_around_the_current_policy(tmp_path, args):
    with job_of(tmp_path, *SMALL, *args, "algo.lr=1e-12") as job:
        learner, batch = job.learner, job.batch()
        module, real = learner.module, batch.get("loss_mask", ...)
        for _ in range(3):
            unsettle(module)
        outputs = module.forward_train(learner.network.batch(batch["obs"], batch.get("state")))
        now = module.get_train_action_dist_cls().from_logits(outputs["action_dist_inputs"])
        ratios = (now.logp(batch["actions"]) - batch["action_logp"]).exp()[real]
        assert ratios.min() < 0.8 and ratios.max() > 1.2

        surrogates = -terms_of(learner, learner.algorithm._reweighted(batch))["policy_loss"]
        expected = batch["advantages"][real] * ratios.clamp(max=2)
        torch.testing.assert_close(surrogates[real], expected, rtol=1e-3, atol=1e-3)

        def reported_kl(overlap):
            learner.is_batch_stale = overlap
            job.learners.update(UpdateRequest({"agent": batch}, 0, 256, seed=0))
            return learner.curve("kl")

        assert reported_kl(True) < 1e-5 < 0.01 < reported_kl(False)


@pytest.mark.parametrize("clip_by", ["global_norm", "norm", "value"])
def test_a_gradient_step_equals_rllibs_clipping_and_torchs_adam(tmp_path, clip_by):
    with job_of(tmp_path, *SMALL, "algo.grad_clip=0.01", f"+algo.rllib.grad_clip_by={clip_by}") as job:
        learner, batch = job.learner, job.batch()
        parameters = list(learner.module.parameters())
        twins = [each.detach().clone() for each in parameters]
        adam = torch.optim.Adam(twins, lr=job.config.algo.lr)
        for scale in (1, 30, 0.001):
            loss = scale * learner.objective(batch, None)[0]
            gradients = dict(enumerate(torch.autograd.grad(loss, parameters, retain_graph=True)))
            clip_gradients(gradients, grad_clip=0.01, grad_clip_by=clip_by)
            for twin, gradient in zip(twins, gradients.values(), strict=True):
                twin.grad = gradient
            adam.step()
            learner.step(batch, (), lambda *_, loss=loss: loss)
        torch.testing.assert_close(parameters, twins)


def test_vtrace_bootstraps_from_the_step_after_each_sequence(tmp_path):
    """On-policy, V-trace's target is the discounted return, so the value loss can be worked out by hand."""
    # A first batch is sampled before there are statistics, so a normalised one is a little off-policy.
    with job_of(
        tmp_path, "algo=appo", *SMALL, zoo("Walk"), "algo.gamma=0.9", "env.normalize_obs=false"
    ) as job:
        learner, batch = job.learner, job.batch()
        value_loss = learner.objective(batch, None)[1]["value_loss"].item()
        values = learner.network.values(batch["obs"].flatten(0, 1), None).view_as(batch["rewards"]).tolist()
        errors = []
        for row, count in enumerate(batch["loss_mask"].sum(dim=1).tolist()):
            target = 0 if batch["terminateds"][row, count - 1] else values[row][count]
            for step in reversed(range(count)):
                target = float(batch["rewards"][row, step]) + 0.9 * target
                errors.append(0.5 * (values[row][step] - target) ** 2)
        assert value_loss == pytest.approx(sum(errors) / len(errors), rel=1e-3)


@pytest.mark.parametrize("slots", [1, 4, 32])
def test_updates_per_step_do_not_depend_on_the_slots(tmp_path, slots):
    args = (
        "algo=dqn",
        "algo.training_intensity=2",
        "stop.env_steps=2048",
        f"parallel.envs_per_worker={slots}",
    )
    with job_of(tmp_path, *args) as job:
        job.train()
        steps = {int(each["step"]) for each in job.learner.default_optimizer.state.values()}
        assert steps == {(2048 - 1000) * 2 // 128}


@pytest.mark.parametrize("args", [("env=batched",), ("env=multi_agent", "policy=lstm")])
def test_a_seed_repeats_a_run(tmp_path, args):
    def weights(seed):
        with job_of(
            tmp_path, *args, *SMALL, "algo.num_epochs=2", "stop.env_steps=768", f"seed={seed}"
        ) as job:
            job.train()
            return [each.tolist() for module in job.learners.weights().values() for each in module.values()]

    assert weights(1) == weights(1) != weights(2)


def test_sacs_targets_move_by_tau_at_each_update(tmp_path):
    one_update = ("algo.num_steps_sampled_before_learning_starts=0", "algo.training_intensity=4")
    with job_of(tmp_path, "algo=sac", "env.id=Pendulum-v1", "algo.tau=0.25", *one_update) as job:
        pairs = job.learner.module.get_target_network_pairs()
        before = [parameters_to_vector(main.parameters()) for main, _ in pairs]
        job.iterate()
        for first, pair in zip(before, pairs, strict=True):
            main, target = (parameters_to_vector(each.parameters()) for each in pair)
            assert not torch.equal(main, first)
            torch.testing.assert_close(target, 0.75 * first + 0.25 * main, rtol=0, atol=1e-6)


def test_schedules_follow_env_steps(tmp_path):
    with job_of(tmp_path, *SMALL, "algo.num_epochs=1", "algo.lr=[[0,0.001],[1024,0]]") as job:
        assert [job.iterate()["learner/lr"] for _ in range(2)] == pytest.approx([0.00075, 0.0005])
