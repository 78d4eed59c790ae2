"""The errors of an env that cannot start, and remedies for errors that rlops's own process causes."""

from rlops.errors import Failure

_REMEDIES = {
    "does not require grad": (
        "rlops steps an env with gradients off, unless it finds backward() or autograd in the env's own "
        "code. Put the part that needs them under `with torch.enable_grad():`."
    ),
    "must have the same dtype, but got Float and Double": (
        "If the env calls torch.set_default_dtype in reset or step, move that call to its __init__: "
        "from there it holds for the env alone."
    ),
    "SystemExit: 2": (
        "If it parses the command line: an env sees no arguments in sys.argv. "
        "Give each option a default, and set it with +env.kwargs.NAME=VALUE."
    ),
}


class UnusableEnv(Failure):
    """An env raised while it was built or first reset. Before a run has begun, that is bad input."""


class SecondStart(UnusableEnv):
    """An env raised while it was built, in a process that had built one like it before."""

    slots: int = 1
    """How many slots the earlier one had."""


def with_remedy(message: str) -> str:
    """`message` holds a traceback. It is text, since the error may have come from another process."""
    known = [remedy for sign, remedy in _REMEDIES.items() if sign in message and remedy not in message]
    return "\n".join([message, *known])
