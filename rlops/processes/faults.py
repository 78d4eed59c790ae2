"""The kinds of trouble that a restart may mend."""

from rlops.errors import user_traceback


class Fault(Exception):
    """Work went wrong, and a restart may do better. The message follows the name of what is restarted.

    A plain `Fault` is an exception in a process that is still sound.
    """

    @classmethod
    def raised(cls, culprit: str, error: BaseException) -> "Fault":
        """Holds the traceback as text, since the error's class may not pickle or be importable elsewhere."""
        verb = "called sys.exit" if isinstance(error, SystemExit) else "raised"
        return cls(f"{culprit} {verb}:\n{user_traceback(error)}")


class Hang(Fault):
    """A call showed no progress within its limit."""


class Crash(Fault):
    """A process died."""


class NodeLost(Crash):
    """A process went with its node, which is no fault of the code that it ran."""
