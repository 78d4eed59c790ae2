from hypothesis import example, given, settings
from hypothesis import strategies as st

from rlops.tracking.spool import clean_key, clean_pairs

ODD = st.one_of(st.text(), st.text("./a (\n", max_size=8), st.text("a/.", min_size=245, max_size=270))


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(ODD)
@example("a\n")
@example("x" * 242 + "/" + "y" * 20)
def test_mlflow_accepts_every_cleaned_key_and_cleaning_again_changes_nothing(key):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(clean_key(key), 0.0, 0, 0)
    assert clean_key(clean_key(key)) == clean_key(key)


def test_legal_keys_stay_and_odd_ones_stay_apart():
    assert clean_key("return/équipe 1:a.b-c") == "return/équipe 1:a.b-c"
    assert clean_key("speed (m/s)").startswith("speed _m/s_")
    assert len({clean_key(key) for key in ("a?b", "a*b", "a_b", "a//b", "a/b")}) == 5


def test_values_are_cut_to_size_and_hold_no_secret():
    pairs = clean_pairs({"long": "x" * 9000, "env.kwargs.api_key": "hunter2", "url": "http://me:hunter2@h"})
    assert len(pairs["long"]) == 6000
    assert "hunter2" not in str(pairs)
