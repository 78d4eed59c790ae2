from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.errors import ConfigError
from rlops.plan.model import Capacity, Node, described_capacity
from rlops.plan.planner import make_plan
from rlops.plan.processes import Demand, fits
from tests.config.support import load

quick = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def maybe(key, values):
    return st.just("") | values.map(lambda value: f"{key}={value}")


def described(line):
    config = load(line)
    return make_plan(config, described_capacity(config))


@quick
@given(st.integers(1, 12), st.integers(1, 64), st.integers(768, 10_000), st.integers(1, 64))
def test_the_steps_of_an_iteration_do_not_depend_on_the_workers(workers, slots, batch, cores):
    counts = f"parallel.workers={workers} parallel.envs_per_worker={slots} algo.train_batch_size={batch}"
    plan = make_plan(load(counts), Capacity((Node(cores),)))
    assert (plan.workers, len(plan.fragment_lengths), plan.envs_per_worker) == (workers, workers, slots)
    assert 1 <= min(plan.fragment_lengths) >= max(plan.fragment_lengths) - 1
    assert abs(plan.steps_per_iteration - batch) <= slots / 2
    assert any("not a multiple" in warning for warning in plan.warnings) == bool(batch % slots)


shares = st.sampled_from([0, 0.25, 0.5, 0.6])
jobs = st.tuples(
    st.sampled_from(["parallel=workers", "parallel=subprocess", "parallel=remote_envs", "parallel=vector"]),
    st.sampled_from(["gpu=none", "gpu=all", "gpu=auto"]),
    maybe("parallel.workers", st.integers(1, 12)),
    maybe("algo.num_learners", st.sampled_from([1, 2, 4])),
    maybe("parallel.threads", st.integers(1, 3)),
    maybe("gpu.learner", shares),
    maybe("gpu.policy", shares),
    st.lists(st.tuples(st.integers(2, 12), st.integers(0, 3)), min_size=1, max_size=3).map(
        lambda nodes: "cluster.nodes=[" + ",".join(f"{{cpus:{c},gpus:{g}}}" for c, g in nodes) + "]"
    ),
).map(" ".join)


@settings(quick, max_examples=120)
@given(jobs)
def test_a_plan_stays_within_the_cluster_and_so_does_a_remedy(line):
    try:
        plan = described(line)
    except ConfigError as error:
        _, offered, remedy = str(error).partition("This fits: ")
        assert offered or "add up to" in str(error)
        if not offered:
            return
        plan = described(f"{line} {remedy}")
    capacity = described_capacity(load(line))
    assert sum(bundle.cpus for bundle in plan.bundles) <= capacity.cpus + 1e-9
    assert sum(bundle.gpus for bundle in plan.bundles) + plan.driver_gpus <= capacity.gpus + 1e-9
    assert plan.driver_gpus <= capacity.nodes[0].gpus
    assert all(bundle.cpus > 0 and bundle.gpus <= 1 for bundle in plan.bundles)
    assert [b.index for b in plan.bundles if b.role == "worker"] == list(
        range(plan.workers * plan.remote_workers)
    )


@quick
@given(st.lists(st.integers(1, 10), max_size=5), st.integers(1, 3))
def test_packing_agrees_with_trying_every_assignment(tenths, cards):
    possible = any(
        all(
            sum(share for share, on in zip(tenths, places, strict=True) if on == card) <= 10
            for card in places
        )
        for places in product(range(cards), repeat=len(tenths))
    )
    assert fits(Demand(0, 0), [(1, Demand(1, share / 10)) for share in tenths], [Node(8, cards)]) == possible
