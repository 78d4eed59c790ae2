import pytest
import yaml

from tests.config.support import load, refusal


def with_kwargs(folder, kwargs):
    (folder / "experiment").mkdir(exist_ok=True)
    (folder / "experiment/own.yaml").write_text(yaml.dump({"env": {"kwargs": kwargs}}))
    return load(f"--config-dir {folder} experiment=own").env.kwargs


def levels(first, following, count=12):
    return {"k": "a", "a0": first} | {f"a{index + 1}": following(index) for index in range(count)}


@pytest.mark.parametrize(
    "kwargs",
    [
        levels("x" * 10, lambda i: f"${{env.kwargs.a{i}}}" * 9),
        levels("", lambda i: f"${{.a{i}}}" * 9),
        levels([1], lambda i: [f"${{..a{i}}}"] * 9),
        levels(["x"], lambda i: [f"${{env.kwargs[a{i}][0]}}" * 9]),
        levels("x", lambda i: f"${{oc.select:'env.kwargs.a{i}',0}}" * 9),
        levels("x", lambda i: f"${{oc.env:RLOPS_UNSET,${{.a{i}}}}}" * 9),
        levels({"a": "x"}, lambda i: {"a": f"${{env.kwargs.a{i}.${{..k}}}}" * 9}),
        levels("x" * 100_000, lambda i: "${.a0}" * 500, count=1),
    ],
)
def test_references_that_multiply_are_refused(tmp_path, kwargs):
    assert "too large once its ${...} are filled in" in refusal(with_kwargs, tmp_path, kwargs)


def test_ordinary_references_are_filled_in(tmp_path):
    chosen = {"by_name": {"a": 1, "b": 2}, "chosen": "${.by_name.${.k}}", "seed": "${seed}"}
    kwargs = with_kwargs(tmp_path, levels("x", lambda i: f"${{.a{i}}}" * 2, count=5) | chosen)
    assert (kwargs["a5"], kwargs["chosen"], kwargs["seed"]) == ("x" * 32, 1, 0)


def test_aliases_of_a_long_text_are_refused(tmp_path):
    assert "too large" in refusal(with_kwargs, tmp_path, {"a": [["x" * 100_000]] * 50})
