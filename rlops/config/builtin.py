"""Where the built-in conf/ is, and single files of it."""

from pathlib import Path

from rlops.config.tree import Tree
from rlops.config.yaml_files import read_yaml

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds conf/ inside the package; a checkout, beside it.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def group_defaults(group: str, option: str) -> Tree:
    """The keys of one built-in option, without the cost of composing a whole config."""
    own = read_yaml(CONF_DIR / group / f"{option}.yaml")
    keys: Tree = {}
    for entry in own.pop("defaults", []):
        if isinstance(entry, str) and entry != "_self_":
            keys |= group_defaults(group, entry)
    return keys | own
