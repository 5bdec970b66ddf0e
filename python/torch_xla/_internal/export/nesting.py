"""The nesting of a model's inputs and outputs as plain JSON, which names no class to import."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils._pytree import TreeSpec, tree_flatten, tree_is_leaf, tree_unflatten


def describe(spec: TreeSpec) -> str:
    """Classes other than lists and dicts become tuples. A class that is a mapping becomes a dict."""

    def plain(node: Any) -> Any:
        if node is _LEAF:
            return None
        if isinstance(node, Mapping):
            return {"dict": [[key, plain(value)] for key, value in node.items()]}
        return {"list" if isinstance(node, list) else "tuple": [plain(child) for child in _children(node)]}

    return json.dumps(plain(tree_unflatten([_LEAF] * spec.num_leaves, spec)))


def nest(description: str, leaves: Sequence[Any]) -> Any:
    def build(node: Any, remaining: Iterator[Any]) -> Any:
        if node is None:
            return next(remaining)
        ((kind, children),) = node.items()
        if kind == "dict":
            return {key: build(child, remaining) for key, child in children}
        return (list if kind == "list" else tuple)(build(child, remaining) for child in children)

    return build(json.loads(description), iter(leaves))


def flatten(description: str, data: Any) -> list[Any]:
    def walk(node: Any, value: Any) -> list[Any]:
        if node is None:
            return [value]
        ((kind, children),) = node.items()
        if kind == "dict":
            names = [key for key, _ in children]
            if not isinstance(value, Mapping) or set(value) != set(names):
                got = list(value) if isinstance(value, Mapping) else type(value).__name__
                raise TypeError(f"the exported model takes the keys {names}, but got {got}")
            return [leaf for key, child in children for leaf in walk(child, value[key])]
        parts = None if tree_is_leaf(value) else _children(value)
        if parts is None or len(parts) != len(children):
            got = type(value).__name__ if parts is None else str(len(parts))
            raise TypeError(f"the exported model takes {len(children)} values there, but got {got}")
        return [leaf for child, part in zip(children, parts, strict=True) for leaf in walk(child, part)]

    return walk(json.loads(description), data)


_LEAF = object()


def _children(node: Any) -> list[Any]:
    return tree_flatten(node, is_leaf=lambda each: each is not node)[0]
