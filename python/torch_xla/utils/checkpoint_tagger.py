"""Names for checkpoints, such as "best" and "latest"."""

import json
import os
from collections.abc import Callable
from typing import Any, Self


def _resolved(path: str | os.PathLike[str]) -> str:
    return os.path.realpath(os.path.expanduser(path))


class CheckpointTagger:
    """Keeps a path for each tag, and calls `remover(path)` when a path loses its last tag."""

    def __init__(self, remover: Callable[[Any], object] | None = None) -> None:
        if remover is not None and not callable(remover):
            raise TypeError(f"the remover must be callable, but got a {type(remover).__name__}")
        self._remover = remover
        self._tags: dict[str, Any] = {}

    @property
    def tags(self) -> dict[str, Any]:
        """The path of each tag."""
        return dict(self._tags)

    def tag(self, name: str, path: str | os.PathLike[str]) -> None:
        """Moves the tag to this path."""
        previous = self._tags.get(name)
        self._tags[name] = path
        # Two spellings of a path are one file, which must not be removed while either has a tag.
        tagged = set(map(_resolved, self._tags.values()))
        if previous is not None and self._remover is not None and _resolved(previous) not in tagged:
            self._remover(previous)

    def save_to_json(self) -> str:
        """Returns the tags as a JSON object."""
        return json.dumps({name: os.fspath(path) for name, path in self._tags.items()})

    @classmethod
    def load_from_json(cls, str_json: str | bytes, remover: Callable[[Any], object] | None = None) -> Self:
        """Returns a tagger with the tags that `save_to_json` gave."""
        tags = json.loads(str_json.removeprefix("\ufeff") if isinstance(str_json, str) else str_json)
        if not isinstance(tags, dict) or not all(isinstance(path, str) for path in tags.values()):
            raise ValueError("load_from_json: expected a JSON object with a path for each tag")
        tagger = cls(remover)
        tagger._tags = tags
        return tagger
