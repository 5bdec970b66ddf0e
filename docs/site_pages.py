"""MkDocs's hook for the pages that `docs` does not hold: the reference, the examples and CONTRIBUTING.md."""

import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType

import generate_api
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files, InclusionLevel

import torch_xla

ROOT = Path(__file__).parents[1]


def _members(module: ModuleType, promised: Collection[str]) -> Iterator[str]:
    """Its classes and functions: those that it defines, and those of ours that it imports for its users."""
    is_package = hasattr(module, "__path__")
    for name, value in vars(module).items():
        if name.startswith("_") or not (inspect.isclass(value) or inspect.isroutine(value)):
            continue
        home = value.__module__ or ""
        if home == f"{module.__name__}.{name}":  # A function that hides its module, whose page has it.
            continue
        if home == module.__name__ or (home.startswith("torch_xla.") and (is_package or name in promised)):
            yield name


@functools.cache
def public_names() -> dict[str, list[str]]:
    """For each public module that has any."""
    found = pkgutil.walk_packages(torch_xla.__path__, "torch_xla.")
    names = ["torch_xla", *(each.name for each in found if not re.search(r"\._|\.demo", each.name))]
    promised = generate_api.public_names()
    pages = {name: sorted(_members(importlib.import_module(name), promised.get(name, ()))) for name in names}
    return {name: members for name, members in pages.items() if members}


def _reference(module: str, members: list[str]) -> str:
    return f"# `{module}`\n\n::: {module}\n    options:\n      members: {members}\n"


def on_config(config: MkDocsConfig) -> None:
    assert config.nav is not None
    config.nav.insert(-1, {"Python API": [{name: f"reference/{name}.md"} for name in public_names()]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    contributing = (ROOT / "CONTRIBUTING.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "contributing.md", content=contributing))
    for module, members in public_names().items():
        files.append(File.generated(config, f"reference/{module}.md", content=_reference(module, members)))
    for path in ROOT.glob("examples/*.py"):
        content = f"# `examples/{path.name}`\n\n````python\n{path.read_text()}````\n"
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, f"examples/{path.stem}.md", content=content, inclusion=unlisted))


def on_page_markdown(markdown: str, **_: object) -> str:
    """The pages link to the repository's files, so that they also read well there."""
    markdown = markdown.replace("](../CONTRIBUTING.md", "](contributing.md")
    return re.sub(r"]\(\.\./(examples/\w+)\.py\)", r"](\1.md)", markdown)


def on_post_build(config: MkDocsConfig) -> None:
    """mkdocstrings reads the source, and passes in silence over a name that it cannot follow there."""
    for module, members in public_names().items():
        page = Path(config.site_dir, "reference", f"{module}.html").read_text()
        if missing := [name for name in members if f'id="{module}.{name}"' not in page]:
            raise PluginError(f"the reference of {module} lacks {', '.join(missing)}")
