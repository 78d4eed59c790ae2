import json
from contextlib import suppress
from typing import Any

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.config.loading import load_config
from rlops.config.overrides import parse_value
from rlops.config.schema import Config
from rlops.config.stored import from_dict, to_dict
from rlops.config.validation import all_keys
from rlops.errors import ConfigError

quick = settings(derandomize=True, deadline=None, database=None, max_examples=200)
awkward = st.text("ab1 ,:'\"\\[]{}()=é$~-.e", max_size=12)


@pytest.mark.parametrize(
    "text",
    [
        "1",
        "-1.5e-3",
        "1e6",
        "inf",
        "null",
        "True",
        "007",
        "a b",
        "[]",
        "[1,[2,x]]",
        "{a:1,b:{c:[2]}}",
        "'1'",
        r"a\,b\=c\ d",
    ],
)
def test_values_that_hydra_reads_mean_the_same(text):
    expected = OverridesParser.create().parse_override(f"key={text}").value()
    assert repr(parse_value("key", text, Any)) == repr(expected)


@quick
@given(st.lists(awkward, max_size=3), st.sampled_from(Quote))
def test_any_text_survives_hydras_quoting(texts, quote):
    quoted = [QuotedString(text, quote).with_quotes() for text in texts]
    assert [parse_value("key", text, str) for text in quoted] == texts
    assert parse_value("key", f"[{', '.join(quoted)}]", Any) == texts


@quick
@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-(2**63), 2**63)
        | st.floats(allow_nan=False, allow_infinity=False),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", min_size=1), inner, max_size=3)
        ),
        max_leaves=8,
    )
)
def test_json_reads_back(value):
    assert repr(parse_value("key", json.dumps(value), Any)) == repr(value)


@settings(quick, max_examples=500)
@given(
    st.sampled_from([*all_keys(Config), "env.kwargs.x", "policies.a", "policies.a.network", "tasks.pool.a"]),
    st.sampled_from(["+", "~"]),
    awkward
    | st.sampled_from(["null", "[]", "{}", "[[1]]", "{a:{}}", "{name:[]}", "true", "-1", "${", "${env}"]),
)
def test_any_override_gives_a_sound_config_or_a_refusal(key, prefix, text):
    config = None
    with suppress(ConfigError):
        config = load_config([f"{prefix}{key}={text}"])
    assert config is None or from_dict(to_dict(config)) == config
