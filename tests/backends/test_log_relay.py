import io
from contextlib import redirect_stdout

from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.backends.remote import LogRelay
from rlops.backends.request import JobOutcome


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("ab é", max_size=5)), st.lists(st.integers(0, 200)))
def test_each_line_is_shown_once_however_the_log_is_cut(lines, cuts):
    text = "".join(f"{line}\n" for line in lines)
    outcome = JobOutcome(2, {"status": "failed"})
    log, relay = f"{text}{outcome.line()}\nlast", LogRelay()
    with redirect_stdout(io.StringIO()) as shown:
        for cut in sorted(cuts):
            relay.update(log[:cut])
        relay.update(log, final=True)
    assert shown.getvalue() == f"{text}last\n"
    assert relay.outcome == outcome


def test_a_retry_starts_a_new_log_and_forgets_the_outcome(capsys):
    relay = LogRelay()
    relay.update(f"first\n{JobOutcome(1).line()}\n", "pod-1")
    relay.update(
        "a second attempt, with a log that is already longer than the whole of the first one's\n", "pod-2"
    )
    assert [line[:8] for line in capsys.readouterr().out.splitlines()] == ["first", "a second"]
    assert relay.outcome is None
