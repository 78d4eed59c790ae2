import pytest

from rlops.config.secrets import redact, redact_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql+psycopg2://me:p@ss/w@db:5432/x", "postgresql+psycopg2://me:***@db:5432/x"),
        ("redis://:pw@h", "redis://:***@h"),
        ("git+https://ghp_abc@host/r.git@v1", "git+https://***@host/r.git@v1"),
        (
            "https://h/a?x=1&access_token=abc&X-Amz-Signature=f0",
            "https://h/a?x=1&access_token=***&X-Amz-Signature=***",
        ),
        ("run +env.kwargs.password='a b' seed=1", "run +env.kwargs.password=*** seed=1"),
        ("http://host:5000/#/users/me@x max_tokens=5", "http://host:5000/#/users/me@x max_tokens=5"),
        ("sqlite:////home/me@corp/mlflow.db", "sqlite:////home/me@corp/mlflow.db"),
    ],
)
def test_redact_text(text, expected):
    assert redact_text(text) == redact_text(expected) == expected


def test_redact_masks_secrets_and_keeps_settings():
    settings = {
        "max_tokens": 5,
        "pad_token": "<pad>",
        "secret": True,
        "token": None,
        "author": "me",
        "key": "w",
    }
    secrets = {"apiKey": "a", "AWS_SECRET_ACCESS_KEY": "b", "HF_TOKEN": "c", "password": 1234}
    assert redact({"x": [settings | secrets]}) == {"x": [settings | dict.fromkeys(secrets, "***")]}
    assert redact({"credentials": {"pin": "9", "retries": 2}}) == {
        "credentials": {"pin": "***", "retries": 2}
    }
