"""Reads the code blocks of README.md and docs/ into files to write and steps to run."""

import re
import shlex
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from tests.commands import ROOT

_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.S | re.M)
_FILE_HEADER = re.compile(r"# ([\w/.-]+\.(?:py|yaml))(?:, run with: (.*)|[,:].*)?\n")
_SHELLS = {"sh", "bash", "shell", "console"}
# A block with no language is a diagram or some output, unless one of its lines starts like this.
_COMMAND = re.compile(r"^(rlops|python|make|pip|kubectl|helm|docker) ", re.M)


@dataclass
class ShellLine:
    """One command of a shell block, with the variables that the block has exported before it."""

    words: list[str]
    exports: dict[str, str] = field(default_factory=dict)

    def __str__(self):
        """The line, with `python -m rlops.NAME` and `python -m rlops NAME` both spelled `rlops NAME`."""
        return re.sub(r"^python -m rlops[. ]", "rlops ", " ".join(self.words))

    @property
    def python_args(self):
        """What follows `python` to run the line in its own spelling."""
        return ["-m", *self.words] if self.words[0] == "rlops" else self.words[1:]


class Script(str):
    """The text of a Python block that is not a file."""


@dataclass
class Page:
    """One page: the files that its blocks define, by path, and its commands and scripts in order."""

    path: Path
    files: dict[str, str] = field(default_factory=dict)
    steps: list[ShellLine | Script] = field(default_factory=list)


def read_page(path):
    page = Page(path)
    for _, language, indented in _BLOCK.findall(path.read_text()):
        text = textwrap.dedent(indented)
        if language in ("python", "yaml") and (header := _FILE_HEADER.match(text)):
            page.files[header[1]] = text[header.end() :]
            if header[2]:
                page.steps += _shell_lines(f"python -m rlops.launch {header[2]}")
        elif language == "python":
            page.steps.append(Script(text))
        elif language in _SHELLS or (not language and _COMMAND.search(text)):
            page.steps += _shell_lines(text)
    return page


def _shell_lines(text):
    exports = {}
    for line in text.replace("\\\n", "").splitlines():
        match shlex.split(line, comments=True):
            case ["export", *assignments]:
                exports = exports | dict(each.split("=", 1) for each in assignments)
            case ["source", ".venv/bin/activate"]:
                pass  # The tests run from that environment.
            case [_, *_] as words:
                # Brackets mark an optional argument, as in `[uri=STORE]`.
                yield ShellLine([word for word in words if not word.startswith("[")], exports)


PAGES = [read_page(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))]
