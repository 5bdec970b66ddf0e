"""What import-linter cannot see of the layers in `pyproject.toml`."""

import ast
from pathlib import Path

INTERNAL = Path(__file__).parents[1] / "python" / "torch_xla" / "_internal"


def test_only_modules_that_clients_or_pickles_name_lie_loose():
    loose = {path.stem for path in INTERNAL.glob("*.py")}
    assert loose == {
        "__init__",
        "jax_workarounds",
        "patched_linear",
        "pjrt",
        "rate_tracker",
        "shardings",
        "tpu",
    }


def names_of_the_package(path):
    """Each name that the file imports from `torch_xla` itself, or gives to `import_module`."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases if alias.name.partition(".")[0] == "torch_xla")
            case ast.ImportFrom("torch_xla", aliases):
                yield from (alias.name for alias in aliases)
            case ast.Call(ast.Attribute(_, "import_module"), [ast.Constant(name)]) if "torch_xla" in name:
                yield name


def test_internal_modules_take_only_the_extension_from_the_package():
    assert {name for path in INTERNAL.rglob("*.py") for name in names_of_the_package(path)} == {"_XLAC"}
