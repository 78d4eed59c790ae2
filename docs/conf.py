"""Sphinx's settings for `make docs`. The source folder is the repository, so links work as they do there."""

import re
from pathlib import Path

import rlops

project = "rlops"
release = rlops.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
# Sphinx would otherwise list every file in these.
exclude_patterns = [".*", "build", "runs"]
myst_heading_anchors = 4
smartquotes = False
highlight_language = "text"

default_role = "literal"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
python_maximum_signature_line_length = 90
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_extra_path = ["index.html"]
html_copy_source = html_show_copyright = False


def add_sidebar(app, name, source):
    """Makes the sidebar from the README's tables of pages, with a caption from each table's first heading."""
    if name != root_doc:
        return
    for caption, rows in re.findall(
        r"^\| (.+?) \|.*\n\|-.*\n((?:\|.*\n)+)", source[0].split("## Manual")[1], re.M
    ):
        pages = re.findall(r"^\| \[(.+?)\]\((.+?)\)", rows, re.M)
        entries = "".join(f"{title} <{Path(file).with_suffix('')}>\n" for title, file in pages)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"


def setup(app):
    app.connect("source-read", add_sidebar)
