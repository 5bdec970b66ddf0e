"""Bounded queues between threads, which can be closed so that nobody waits forever."""

import collections
import threading
from collections.abc import Hashable
from typing import Any


class QueueBase:
    """What the two queues share. `put` waits while there are `maxsize` items."""

    def __init__(self, maxsize: int = 1024) -> None:
        if maxsize < 1:
            raise ValueError(f"a queue's maxsize must be at least 1, but got {maxsize}")
        self._maxsize = maxsize
        self._changed = threading.Condition()
        self._has_writers = self._has_readers = True

    def max_size(self) -> int:
        """Returns the number of items at which `put` waits."""
        return self._maxsize

    def close_write(self) -> None:
        """Says that no more items will come. `get` then returns `None` rather than wait."""
        with self._changed:
            self._has_writers = False
            self._changed.notify_all()

    def close(self) -> None:
        """Like `close_write`, and also makes `put` discard its item at once."""
        with self._changed:
            self._has_readers = False
            self.close_write()


class Queue(QueueBase):
    """First in, first out."""

    def __init__(self, maxsize: int = 1024) -> None:
        super().__init__(maxsize)
        self._items: collections.deque[Any] = collections.deque()

    def put(self, item: Any) -> None:
        """Waits for room, and adds the item."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._items) < self._maxsize or not self._has_readers)
            if self._has_readers:
                self._items.append(item)
                self._changed.notify_all()

    def get(self) -> Any:
        """Waits for an item and removes it. Returns `None` once the queue is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._items or not self._has_writers)
            self._changed.notify_all()
            return self._items.popleft() if self._items else None


class KeydQueue(QueueBase):
    """Items are taken by key, in any order."""

    def __init__(self, maxsize: int = 1024) -> None:
        super().__init__(maxsize)
        self._items: dict[Hashable, Any] = {}
        self._wanted: list[Hashable] = []

    def put(self, key: Hashable, item: Any) -> None:
        """Waits for room, or for a reader to want this key, and stores the item in place of any with the key."""
        with self._changed:
            self._changed.wait_for(
                lambda: len(self._items) < self._maxsize or key in self._wanted or not self._has_readers
            )
            if self._has_readers:
                self._items[key] = item
                self._changed.notify_all()

    def get(self, key: Hashable) -> Any:
        """Waits for this key's item and removes it. Returns `None` if the queue is closed without one."""
        with self._changed:
            self._wanted.append(key)
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: key in self._items or not self._has_writers)
            finally:
                self._wanted.remove(key)
            self._changed.notify_all()
            return self._items.pop(key, None)
