"""The rule that tells a slow test from a quick one, by what its source says."""

import functools
import inspect
import re
from contextlib import suppress

_SLOW_WORDS = re.compile(
    r"""
    \b(Command|Child|ProcessPool|PeriodicEvaluator|subprocess|ray\.init|Cluster)\b  # processes
    | \.ray\( | can_fork
    | \.train\( | \.export\( | export_run | rlops\.compare\b | \bwhile\ job\b  # whole runs
    | \bonnx | compile= | torch\.compile  # compilers
    | @given  # searches by Hypothesis
    """,
    re.VERBOSE,
)


def is_slow(test):
    """Whether the test is marked slow, or it, a fixture or a helper that they name has a slow word."""
    if test.get_closest_marker("slow"):
        return True
    fixtures = [each.func for found in test._fixtureinfo.name2fixturedefs.values() for each in found]
    waiting, seen = [test.function, *fixtures], set()
    while waiting:
        if (each := waiting.pop()) not in seen:
            seen.add(each)
            has_slow_word, helpers = _read(each)
            if has_slow_word:
                return True
            waiting += helpers
    return False


@functools.cache
def _read(helper):
    """Returns whether a function or class of the tests has a slow word, and the others that it names."""
    module = inspect.getmodule(helper)
    if module and module.__name__.startswith("tests."):
        with suppress(OSError, TypeError):
            source = inspect.getsource(helper)
            named = [vars(module).get(word) for word in set(re.findall(r"(?<![.\w])\w+", source))]
            helpers = [each for each in named if inspect.isfunction(each) or inspect.isclass(each)]
            return bool(_SLOW_WORDS.search(source)), helpers
    return False, []
