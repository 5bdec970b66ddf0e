"""The manual's names, links and commands exist, and its generated pages and its figures are current."""

import re
import runpy

import pytest
import torch
from manual.pages import PAGES, ROOT
from operators import exceptions, opinfo
from support import run_python


def test_each_name_in_the_text_is_there_after_a_bare_import():
    aliases = {"torch_xla": "", "xm": "xm.", "xr": "xr.", "xs": "distributed.spmd."}
    pattern = rf"`({'|'.join(aliases)})\.([\w.]*\w)"
    pages = [page.read_text() for page in PAGES if page.name != "api.md"]
    names = {aliases[start] + rest for text in pages for start, rest in re.findall(pattern, text)}
    assert "experimental.eager_mode" in names
    run_python(f"import operator, torch_xla; operator.attrgetter(*{sorted(names)})(torch_xla)")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_files_and_make_targets_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    for path in re.findall(r"\b(?:src|tests|examples|benchmarks|docs)/[\w/]+\.\w+", text):
        assert (ROOT / path).exists(), path
    commands = "".join(re.findall(r"```sh\n.*?```|`make .*?`", text, re.S))
    for target in re.findall(r"(?:`|^)make ([\w-]+)", commands, re.M):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target


@pytest.mark.parametrize("name", ["api", "patches", "settings"])
def test_a_generated_page_is_current(name):
    generator = runpy.run_path(ROOT / "docs" / f"generate_{name}.py")
    assert generator["page"]() == (ROOT / "docs" / f"{name}.md").read_text()


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the page counts the entries of 2.13")
def test_the_count_of_fallbacks_is_current():
    names = {entry.full_name for entry in opinfo.entries_for(torch.float32)}
    claim = f"{len(names & exceptions.FALLBACKS)} of the {len(names)} entries"
    assert claim in " ".join((ROOT / "docs" / "operators.md").read_text().split())


def test_every_list_of_pytorchs_versions_is_the_builds():
    build = runpy.run_path(ROOT / "cmake" / "installed_torch.py")
    versions = [f"2.{minor}" for minor in range(build["OLDEST"][1], build["NEWEST"][1] + 1)]
    makefile, workflow = ((ROOT / name).read_text() for name in ("Makefile", ".github/workflows/release.yml"))
    assert str(versions).replace("'", '"') in workflow
    assert f"OLDEST_AND_NEWEST := {versions[0]} {versions[-1]}\n" in makefile
    between = [each for each in versions[1:-1] if not build["DEFAULT"].startswith(each)]
    assert f"BETWEEN := {' '.join(between)}\n" in makefile
    ranges = {each for page in PAGES for each in re.findall(r"2\.\d\d to 2\.\d\d", page.read_text())}
    assert ranges == {f"{versions[0]} to {versions[-1]}"}
