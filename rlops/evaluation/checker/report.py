"""What a check found, and how it reads."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rlops.config.secrets import redact_text
from rlops.errors import ConfigError, Failure, user_traceback
from rlops.plan.traits import counted


@dataclass
class Report:
    facts: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    """By topic, so that a fault which shows at every step is told once."""
    notes: list[str] = field(default_factory=list)
    command: str = ""
    raised: bool = False

    def problem(self, topic: str, message: str) -> None:
        self.problems.setdefault(topic, message)

    @contextmanager
    def catching(self, during: str = "") -> Iterator[None]:
        """What the env raises, or an adapter holds against it, is a problem too."""
        try:
            yield
        except (ConfigError, Failure) as error:
            self.raised = True
            reason = str(error).partition("; `python -m rlops.check`")[0].removesuffix(".")
            self.problem(reason, f"{during}{reason}" + "." * ("\n" not in reason))
        except (Exception, SystemExit) as error:
            self.raised = True
            self.problem(repr(error), f"{during}The env raised:\n{user_traceback(error)}")

    def __str__(self) -> str:
        lines = [f"{name:<8}{fact}" for name, fact in self.facts.items()]
        for label, messages in (("Note", self.notes), ("Problem", self.problems.values())):
            lines += [f"\n{label}: {textwrap.indent(message, '  ').lstrip()}" for message in messages]
        if self.problems:
            lines.append(f"\n{counted(len(self.problems), 'problem')} found.")
        else:
            lines.append(f"\nNo problems found. Train it with:\n  {self.command}")
        return redact_text("\n".join(lines))
