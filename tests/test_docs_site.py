"""The site that `make docs` builds."""

import re
import shlex
import shutil

import pytest

import rlops
from tests.backends.tools import make, run
from tests.commands import ROOT, Command


def build(repository, out, code=0):
    """Runs the recipe of `make docs` on `repository`, in a fork that has imported torch already."""
    _, *args = shlex.split(run(*make("--dry-run", "docs", "WRAP=")).splitlines()[0])
    places = {"docs": repository / "docs", ".": repository, "build/docs": out / "site"}
    return Command("tests.forked_python", out, *(places.get(each, each) for each in args)).wait(code)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    out = tmp_path_factory.mktemp("docs")
    build(ROOT, out)
    return out / "site"


@pytest.mark.parametrize("name", rlops.__all__)
def test_a_public_name_is_in_the_reference_with_a_docstring_of_its_own(name, site):
    assert f'id="rlops.{name}"' in (site / "docs/api.html").read_text(), "add it to docs/api.md"
    assert getattr(rlops, name).__doc__


def test_every_page_is_in_the_sidebar(site):
    linked = re.findall(
        r'class="toctree-l1[^>]*><a [^>]*href="docs/(\w+)', (site / "README.html").read_text()
    )

    assert sorted(linked) == sorted(page.stem for page in (ROOT / "docs").glob("*.md"))


def test_a_browser_loads_nothing_from_elsewhere(site):
    remote = r"""(src=|<link [^>]*href=|url\(|@import )["']?(https?:)?//"""
    files = [*site.rglob("*.html"), *site.rglob("*.css")]

    assert site / "index.html" in files
    assert [file for file in files if re.search(remote, file.read_text())] == []


def test_a_broken_link_or_anchor_fails_the_build(tmp_path):
    repository = tmp_path / "repository"
    (repository / "docs").mkdir(parents=True)
    for name in ("conf.py", "index.html"):
        shutil.copy(ROOT / "docs" / name, repository / "docs")
    (repository / "docs/page.md").write_text("# Page\n\n[a](gone.md) [b](../README.md#nowhere)\n")
    (repository / "README.md").write_text("# Top\n\n## Manual\n\n| All |\n|---|\n| [Page](docs/page.md) |\n")

    errors = build(repository, tmp_path, code=1).stderr

    assert "gone" in errors and "nowhere" in errors
