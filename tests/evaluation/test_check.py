import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium.vector import AutoresetMode

from rlops.check import main
from rlops.config.loading import load_config
from rlops.errors import ConfigError

FLAWED = Path(__file__).with_name("flawed.py")
TASKS = ("tasks=round_robin", "+tasks.pool.slow.pace=1", "+tasks.pool.fast.pace=2")


def own(name, **kwargs):
    return [f"env.target={FLAWED}:{name}", *(f"+env.kwargs.{key}={value}" for key, value in kwargs.items())]


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.setattr("rlops.evaluation.checker._INSPECTED_STEPS", 210)

    def run(code, *args):
        found, output = main(list(args)), capsys.readouterr().out
        assert found == code, output
        return output

    return run


@pytest.mark.parametrize(
    ("args", "kind"),
    [
        *(([f"env={kind}"], kind) for kind in ("single", "batched", "multi_agent", "task_switching")),
        *(([f"env.id={name}"], "single") for name in ("Pendulum-v1", "FrozenLake-v1", "Blackjack-v1")),
        *((["env=batched", f"env.id={name}"], "batched") for name in ("CartPole-v1", "FrozenLake-v1")),
        (["env.target=pettingzoo.classic.tictactoe.tictactoe:env"], "multi_agent"),
        (["env.target=mpe2.simple_spread.simple_spread:parallel_env"], "multi_agent"),
        (own("Walk"), "single"),
        (own("Walk", flaw="old_reset"), "single"),
        (own("Walk", flaw="old_step"), "single"),
        (own("Counters", does="SAME_STEP"), "batched"),
        (own("Walks"), "batched"),
        *(
            ([f"env.target=tests.envs.libraries:{name}", "parallel.envs_per_worker=2"], "batched")
            for name in ("sb3", "pool", "torch_rl", "OldVector", "IsaacLab", "ManiSkill", "RslRl")
        ),
        (own("Walks", flaw="one_generator"), "batched"),
        ([*own("Tasked"), *TASKS], "single"),
        *((own("Counters", does=mode.name, says=mode.name), "batched") for mode in AutoresetMode),
    ],
)
def test_a_sound_env_passes_and_its_kind_is_named(check, args, kind):
    output = check(0, *args)
    assert f"for env={kind}" in output
    assert "ms per slot" in output


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (own("Walk", flaw="longer"), "of shape (3,), which does not fit"),
        (own("Walk", flaw="column"), "has shape (2, 1), but its space has shape (2,)"),
        (own("Walk", flaw="double"), "has dtype float64, but its space has dtype float32"),
        (own("Walk", flaw="outside"), "outside its space: entry 0"),
        (own("Walk", flaw="undefined"), "observation is not finite: NaN in slot 0, at step 7"),
        (own("Walk", flaw="inf_reward"), "reward is not finite: inf in slot 0, at step 7"),
        (own("Walk", flaw="two_rewards"), "a reward of shape (2,)"),
        (own("Walk", flaw="raises"), 'raise KeyError("no such square")'),
        (own("Walk", flaw="mask"), "no legal action in slot 0, at step 7"),
        (own("Walk", flaw="unseeded"), "seed is ignored"),
        (own("Walk", flaw="fixed"), "draws the same numbers whatever it is"),
        (own("OnTheClass"), "They have board"),
        (own("only_one"), "share one env object"),
        (own("Walks", flaw="mixes"), "only the other slots' actions"),
        (own("Walks", flaw="resets_all"), "reset_slots changed a slot that it was not given"),
        (own("Walks", flaw="one_draw"), "All slots draw the same numbers"),
        (own("Counters", does="SAME_STEP", says="NEXT_STEP"), "AutoresetMode.SAME_STEP"),
        (own("Counters", does="SAME_STEP", says="DISABLED"), "AutoresetMode.SAME_STEP"),
        (own("Counters", does="SAME_STEP", says="NEXT_STEP", final=False), "shows the start of the next"),
        (own("Counters", does="NEXT_STEP", says="SAME_STEP"), "does not reset it"),
        (own("Counters", does="NEXT_STEP", says="DISABLED"), "changed slots outside the mask"),
        (own("Counters", does="DISABLED", says="NEXT_STEP", reward=0), "should have reset it"),
        ([*own("Tasked"), *TASKS, "+tasks.pool.odd.speed=1"], "On the task odd: The env raised"),
        ([*own("Walk"), *TASKS, "+tasks.pool.odd.pase=1"], "Did you mean pace?"),
    ],
)
def test_a_flaw_is_named_and_nothing_else_is(check, args, words):
    output = check(1, *args)
    assert words in output
    assert "1 problem found" in output


def test_doubts_are_notes(check):
    assert "draws from a global generator" in check(0, *own("Walk", flaw="global"))
    assert "All tasks gave the same" in check(0, *own("Tasked", flaw="deaf"), *TASKS)
    assert "was seen to do so in the step" in check(0, *own("Counters", does="SAME_STEP", final=False))


def test_the_command_it_prints_is_one_the_launcher_takes(check):
    command = shlex.split(check(0, *own("Walks", flaw="five")).splitlines()[-1])
    config = load_config(command[command.index("launch") + 1 :])
    assert (config.env.name, config.env.kwargs) == ("batched", {"flaw": "five"})


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["env.id=CartPol-v1"], "CartPole"),
        (own("Wlak"), "Did you mean Walk?"),
        (own("Walk", flow=1), "Did you mean flaw?"),
        (["env=batched", *own("Walk")], "Use env=single"),
        (["env.tagret=x"], "target"),
        (["-m", "seed=0,1"], "one env at a time"),
        (["resume=somewhere"], "continues training"),
    ],
)
def test_bad_input_is_refused(args, words):
    with pytest.raises(ConfigError) as caught:
        main(args)
    assert words in str(caught.value)


def test_the_real_command_exits_with_1_and_never_imports_ray():
    command = [sys.executable, "-X", "importtime", "-m", "rlops.check", *own("Walk", flaw="undefined")]
    done = subprocess.run(command, cwd=FLAWED.parents[2], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1 and "NaN" in done.stdout
    assert "torch" in imported and not {"ray", "mlflow"} & imported
