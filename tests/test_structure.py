"""What keeps the source readable. import-linter holds the direction of imports."""

import ast
from collections import Counter

from tests.commands import ROOT

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "rlops").rglob("*.py")}
CLASSES = [node for tree in SOURCES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def test_every_class_has_a_docstring_and_a_name_of_its_own():
    assert [node.name for node in CLASSES if not ast.get_docstring(node)] == []
    assert [
        name for name, count in Counter(node.name.lstrip("_") for node in CLASSES).items() if count > 1
    ] == []


def test_only_the_commands_print():
    printing = {
        path.relative_to(ROOT / "rlops").parts[0]
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and node.id == "print"
    }
    assert printing == {"cli"}
