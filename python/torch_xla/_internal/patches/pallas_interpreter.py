"""Mends Pallas's interpreter for a load or a store with a mask and a constant index, as in `store(ref.at[0], x, mask)`.

From JAX 0.10, such an index reaches the interpreter as an integer of Python's, whose `shape` it then asks for.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from torch_xla._internal.patches import late_imports


def accept_constant_indices() -> None:
    late_imports.when_imported("jax._src.pallas.primitives", _wrap_the_rules)


def _wrap_the_rules(primitives: ModuleType) -> None:
    rules = getattr(sys.modules.get("jax._src.state.discharge"), "_discharge_rules", {})
    for name in "load_p", "swap_p":
        if (primitive := getattr(primitives, name, None)) in rules:
            rules[primitive] = _with_arrays(rules[primitive])


def _with_arrays(rule: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return rule(
            *(np.asarray(x, x.dtype) if type(x).__name__ == "TypedInt" else x for x in args), **kwargs
        )

    return call
