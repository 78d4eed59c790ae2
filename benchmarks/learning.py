"""What the presets learn."""

from statistics import fmean

from benchmarks.harness import evaluate, rlops, table

SPREAD = ("env=multi_agent", "env.target=mpe2.simple_spread_v4:parallel_env", "+policies.shared.agents=[*]")
# The overrides, RL Baselines3 Zoo's published single run, and the target for our mean.
RUNS = {
    "cartpole_ppo": (["experiment=cartpole_ppo"], 500, 495),
    "acrobot_ppo": (["experiment=acrobot_ppo"], -73.5, -85),
    "pendulum_ppo": (["experiment=pendulum_ppo"], -172, -200),
    "lunarlander_ppo": (["experiment=lunarlander_ppo"], 242, 230),
    "pendulum_sac": (["experiment=pendulum_sac"], -157, -180),
    "cartpole_dqn": (["experiment=cartpole_dqn"], "-", 450),
    "algo=dqn": (["algo=dqn"], "-", 450),
    "cartpole_appo": (["experiment=cartpole_appo"], "-", 450),
}
# The factor on the rewards, and the shift of the observations.
UNITS = [(1, 0), (1e-6, 1e6), (1e6, 1e6)]


def score(overrides, *evaluation):
    """The steps that a run took, and its last checkpoint's mean return over 100 episodes."""
    with rlops(*overrides, endless=False) as job:
        steps = job.finish().points()[-1]["env_steps"]
        return steps, evaluate(job.run, job.folder / "scores", "episodes=100", *evaluation)["return_mean"]


def learning(options):
    rows = []
    for name, (overrides, zoo, goal) in RUNS.items():
        if options.only and name not in options.only:
            continue
        steps, returns = zip(*(score([*overrides, f"seed={seed}"]) for seed in range(3)), strict=True)
        by_seed = ", ".join(f"{each:.1f}" for each in returns)
        rows.append([f"`{name}`", f"{fmean(steps):,.0f}", f"{fmean(returns):.1f}", by_seed, zoo, goal])
        print(*rows[-1], flush=True)
    table(
        "Return over 100 greedy episodes", ["Preset", "Steps", "Mean", "Seeds 0, 1, 2", "Zoo", "Target"], rows
    )


def units(options):
    """Default settings on the same envs in other units. The return is in the env's own."""
    rows = []
    for env, steps in {"CartPole-v1": 30_720, "Pendulum-v1": 122_880}.items():
        for reward, shift in UNITS if not options.only or env in options.only else ():
            wrapper = f"{{_target_:benchmarks.units.OtherUnits,reward:{reward},shift:{shift}}}"
            args = (f"env.id={env}", f"env.wrappers=[{wrapper}]", f"stop.env_steps={steps}")
            returns = []
            for seed in range(3):
                with rlops(*args, f"seed={seed}", endless=False) as job:
                    returns.append(job.finish().points()[-1]["return_mean"])
            by_seed = ", ".join(f"{each:.0f}" for each in returns)
            rows.append([env, f"{steps:,}", f"{reward:g}", f"{shift:g}", f"{fmean(returns):.0f}", by_seed])
    table("Training return", ["Env", "Steps", "Rewards times", "Shift", "Mean", "Seeds 0, 1, 2"], rows)


def spread(options):
    """PettingZoo's simple_spread, one policy for its three agents. The untrained one is near uniform."""
    _, untrained = score([*SPREAD, "algo.lr=1e-12", "stop.env_steps=1"], "stochastic=true")
    steps, trained = score([*SPREAD, "algo.gamma=0.95", "algo.num_epochs=4", "stop.env_steps=150000"])
    table(
        "simple_spread",
        ["Policy", "Return"],
        [["random", f"{untrained:.1f}"], [f"{steps:,} steps", f"{trained:.1f}"]],
    )
