"""Replaces the tensors in a nested structure, such as a batch or a checkpoint."""

import copy
import dataclasses
from collections import UserDict, UserList
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")


def map_tensors(data: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    """Returns a copy with the same types and the same sharing. Parts that hold no tensor are not copied."""
    return map_instances(data, torch.Tensor, convert)


def map_instances(data: Any, kind: type[_T], convert: Callable[[_T], Any]) -> Any:
    return _Mapper(kind, convert).map(data)


class _Mapper:
    def __init__(self, kind: type[_T], convert: Callable[[_T], Any]) -> None:
        self._kind, self._convert = kind, convert
        # The original is kept too, so that its id is not reused.
        self._done: dict[int, tuple[Any, Any]] = {}

    def map(self, item: Any) -> Any:
        if id(item) not in self._done:
            self._done[id(item)] = item, item  # A cycle back to it ends here.
            self._done[id(item)] = item, self._rebuild(item)
        return self._done[id(item)][1]

    def _rebuild(self, item: Any) -> Any:
        if isinstance(item, self._kind):
            return self._convert(item)
        if isinstance(item, UserDict | UserList):
            return self._with_attributes(item)
        if isinstance(item, dict | list):
            return self._with_entries(item)
        if isinstance(item, tuple | set | frozenset):
            return self._with_members(item)
        if hasattr(item, "__dict__") or dataclasses.is_dataclass(item):
            return item if isinstance(item, type | type(copy)) else self._with_attributes(item)
        return item

    def _changes(self, entries: Any) -> dict[Any, Any]:
        return {key: mapped for key, value in entries if (mapped := self.map(value)) is not value}

    def _with_entries(self, item: dict[Any, Any] | list[Any]) -> Any:
        changes = self._changes(item.items() if isinstance(item, dict) else enumerate(item))
        result = copy.copy(item) if changes else item
        for key, value in changes.items():
            result[key] = value
        return result

    def _with_members(self, item: tuple[Any, ...] | set[Any] | frozenset[Any]) -> Any:
        if not self._changes(enumerate(item)):
            return item
        members = [self.map(member) for member in item]
        return item._make(members) if hasattr(item, "_make") else type(item)(members)

    def _with_attributes(self, item: Any) -> Any:
        names = (
            vars(item) if hasattr(item, "__dict__") else [field.name for field in dataclasses.fields(item)]
        )
        changes = self._changes((name, object.__getattribute__(item, name)) for name in list(names))
        result = copy.copy(item) if changes else item
        for name, value in changes.items():
            object.__setattr__(result, name, value)
        return result
