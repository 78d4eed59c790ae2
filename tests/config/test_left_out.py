"""What a saved config keeps and leaves out, and what a resume may change."""

import shlex

import pytest

from rlops.config.interpolation import masked_overrides
from rlops.config.resume import config_for_resume
from rlops.config.secrets import redact, redact_text
from rlops.config.stored import flatten, load_saved_config, save_config
from rlops.runs.output import SecretMasker
from tests.config.support import load, refusal

CLIP = "'env.wrappers=[{_target_: gymnasium.wrappers.ClipReward, max_reward: 1}]'"


@pytest.fixture
def saved(tmp_path):
    def save(line):
        save_config(load(line), tmp_path / "config.yaml")
        return tmp_path / "config.yaml"

    return save


def resumed(path, line=""):
    return config_for_resume(path, shlex.split(line))


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        *(("start_token", 5, False), ("stop_token", "</s>", False), ("endToken", "END_OF_TURN", False)),
        *(("tool_token", "<|tool_call|>", False), ("goal_token", 50256, False), ("token", "X", False)),
        *(("secret", 42, False), ("auth", "none", False), ("sim_token", "hunter2", True)),
        *(("backend_token", "correcthorse", True), ("secret", "hunter2", True), ("api_token", 123, True)),
        ("client_secret", "abc", True),
    ],
)
def test_the_guess_is_the_same_for_data_and_text(name, value, is_secret):
    shown = "***" if is_secret else value
    assert redact({name: value}) == {name: shown}
    assert redact({f"env.kwargs.{name}": str(value)}) == {f"env.kwargs.{name}": str(shown)}
    assert redact_text(f"a +env.kwargs.{name}={value} b") == f"a +env.kwargs.{name}={shown} b"


def test_a_token_in_a_uri_is_masked_however_short():
    assert redact_text("http://h/?token=12&x=1") == "http://h/?token=***&x=1"


def test_a_vocabularys_tokens_are_saved_and_the_run_resumes(saved, caplog):
    path = saved("+env.kwargs.start_token=5 '+env.kwargs.stop_token=</s>' +env.kwargs.mask_token=***")
    assert resumed(path).env.kwargs == {"start_token": 5, "stop_token": "</s>", "mask_token": "***"}
    assert not caplog.text


def test_a_word_that_is_not_read_as_text_gets_a_warning(caplog):
    config = load("+env.kwargs.lang=no +env.kwargs.version=1.10 +env.kwargs.p=0.10 env.normalize_obs=no")
    assert config.env.kwargs == {"lang": False, "version": 1.1, "p": 0.1}
    assert "lang=no is read as false" in caplog.text and "\"+env.kwargs.version='1.10'\"" in caplog.text
    assert len(caplog.records) == 2
    assert load("\"+env.kwargs.version='1.10'\"").env.kwargs == {"version": "1.10"}


def test_a_guess_is_announced_and_can_be_overruled(saved, caplog):
    path = saved("+env.kwargs.secret=apples")
    assert "'secrets.keep=[env.kwargs.secret]'" in caplog.text and "apples" not in caplog.text
    # The mask itself must never reach the env.
    assert "secret in env.kwargs.secret" in refusal(resumed, path, "secrets.keep=[env.kwargs.secret]")
    caplog.clear()
    path = saved("+env.kwargs.secret=apples secrets.keep=[env.kwargs.secret]")
    assert resumed(path).env.kwargs == {"secret": "apples"} and not caplog.text


def test_a_declared_secret_is_kept_out_of_everything(saved, caplog):
    args = ["+env.kwargs.login={pin: 4711, word: sesame-7}", "+env.kwargs.n=3", "secrets.mask=[env.*.login]"]
    line = shlex.join([*args, "run.name=${hydra:job.override_dirname}"])
    config, path = load(line), saved(line)
    outputs = (
        path.read_text(),
        flatten(config),
        masked_overrides(args, config),
        SecretMasker(config)("sesame-7"),
    )
    assert "4711" not in str(outputs) and "sesame-7" not in str(outputs) and not caplog.text
    assert flatten(config)["env.kwargs.n"] == "3"
    assert "env.kwargs.login.pin, env.kwargs.login.word" in refusal(resumed, path, "secrets.mask=[]")
    assert resumed(path, shlex.quote(args[0])).env.kwargs == config.env.kwargs


def test_what_an_earlier_guess_masked_is_still_asked_for(saved):
    path = saved("+env.kwargs.start_token=77 '+env.kwargs.args=x stop_token=77'")
    path.write_text(path.read_text().replace(": 77", ": '***'").replace("=77", "=***"))
    assert "secret in env.kwargs.start_token, env.kwargs.args" in refusal(load_saved_config, path)
    assert resumed(path, "env.kwargs.start_token=5 env.kwargs.args=x").env.kwargs["start_token"] == 5


def test_a_secret_of_the_network_can_be_given_again(saved):
    path = saved("policy.target=m:Net +policy.kwargs.hf_token=hunter2 +policy.kwargs.width=3")
    assert resumed(path, "policy.kwargs.hf_token=hunter2").policy.kwargs["hf_token"] == "hunter2"
    assert "Cannot resume" in refusal(resumed, path, "policy.kwargs.hf_token=hunter2 policy.kwargs.width=4")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("+env.kwargs.pin=1 secrets.mask=[env.kwargs.pn]", "Did you mean env.kwargs.pin"),
        ("secrets.keep=[nothing]", "secrets.keep has nothing, which is not set"),
        ("secrets.mask=[seed]", "cannot be opened without seed"),
        ("score.mode=mim", "Did you mean min"),
        ("score.metric=", "score.metric"),
        ("\"score.metric=''\"", "auto or a curve's name"),
        ("stop.score=high", "stop.score=high"),
        ("stop.score=true", "stop.score=true"),
        ("stop.score=nan", "stop.score=nan"),
    ],
)
def test_refusals(line, said):
    assert said in refusal(load, line)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        *(("", 450), ("stop.score=off", 450), ("stop.score=490", None), ("stop.score=0", None)),
        *(("score.metric=info/x", None), ("score.mode=min", None), ("stop.score=9 stop.return_mean=7", 7)),
    ],
)
def test_an_examples_return_does_not_end_a_run_with_a_goal_of_its_own(saved, line, expected):
    assert load(line).stop.return_mean == expected
    assert resumed(saved(""), line).stop.return_mean == expected


def test_a_return_that_the_user_set_outlasts_a_new_goal(saved):
    assert resumed(saved("stop.return_mean=100"), "stop.score=490").stop.return_mean == 100


@pytest.mark.parametrize(
    ("run", "change", "is_refused"),
    [
        ("algo=dqn", "algo.reward_scale=0.01", True),
        ("algo=sac", "algo.reward_scale=5", True),
        ("algo=dqn", CLIP, True),
        ("algo=dqn algo.n_step=3", "algo.gamma=0.5", True),
        ("algo=dqn algo.n_step=3", "algo.gamma=0.5 algo.n_step=1", True),
        ("algo=dqn algo.n_step=1", "algo.gamma=0.5 algo.n_step=3 algo.replay_capacity=500", False),
        (f"algo=dqn algo.reward_scale=0.1 {CLIP}", f"algo=dqn algo.reward_scale=0.1 {CLIP}", False),
        ("algo=dqn sampler=rllib", "algo.gamma=0.5", False),
        ("algo=ppo", f"algo.reward_scale=0.01 algo.gamma=0.5 {CLIP}", False),
    ],
)
def test_a_resume_keeps_the_meaning_of_a_replay_buffer(saved, run, change, is_refused):
    if is_refused:
        assert "the replay buffer holds" in refusal(resumed, saved(run), change)
    else:
        assert resumed(saved(run), change) == load(f"{run} {change}")


def test_a_changed_env_over_an_old_buffer_gets_a_warning(saved, caplog):
    path = saved("algo=dqn +env.kwargs.pay=1")
    resumed(path, "algo.lr=1e-4")
    assert not caplog.text
    resumed(path, "env.kwargs.pay=2")
    assert "env.kwargs changed, and the replay buffer holds transitions from before" in caplog.text
