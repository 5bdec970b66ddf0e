"""What a captured step depends on in Python, and a replay must therefore check."""

import contextlib
import pickle
import random
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_xla._internal.steps import step_closures

_changes_of_mode = 0


class _Watched(threading.local):
    state: "HostState | None" = None


_watched = _Watched()


def is_capturing() -> bool:
    return _watched.state is not None


def count_change_of_mode(train: Callable[..., Any], module: torch.nn.Module, mode: bool = True) -> Any:
    global _changes_of_mode
    _changes_of_mode += getattr(module, "training", mode) != mode
    return train(module, mode)


def or_is_capturing(is_stream_capturing: Callable[[], bool]) -> bool:
    return is_stream_capturing() or (not torch.compiler.is_compiling() and is_capturing())


def note_schedule(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _watched.state is not None:
        _watched.state.refusal = "it steps a scheduler; do that between the calls"
    return step(*args, **kwargs)


class HostState:
    """That of one run of the step."""

    def __init__(self) -> None:
        self.refusal: str | None = None
        self._modes = _changes_of_mode
        self._optimizers: dict[Optimizer, tuple[object, list[Any]]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _Rates.send_all()
        generators, closures = _generator_states(), step_closures.count()
        hooks = (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        )
        _watched.state = self
        try:
            yield
        finally:
            _watched.state = None
            for hook in hooks:
                hook.remove()
            for optimizer in self._optimizers:
                _Rates.of(optimizer).take_out()
        if generators != _generator_states():
            self.refusal = "it draws random numbers on the host"
        if closures != step_closures.count():
            self.refusal = "it adds a step closure; do that between the calls"
        if not self.holds():
            self.refusal = "it changes a module's mode or an optimizer's settings; do that between the calls"

    def holds(self) -> bool:
        return self._modes == _changes_of_mode and all(
            optimizer.state is state and _settings_of(optimizer) == settings
            for optimizer, (state, settings) in self._optimizers.items()
        )

    def send_rates(self) -> None:
        for optimizer in self._optimizers:
            _Rates.of(optimizer).send(optimizer)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _watched.state is self:
            self._optimizers.setdefault(optimizer, (optimizer.state, _settings_of(optimizer)))
            _Rates.of(optimizer).put_in(optimizer)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _watched.state is self:
            _Rates.of(optimizer).take_out()


def _generator_states() -> Hashable:
    return (
        random.getstate(),
        pickle.dumps(np.random.get_state(legacy=False)),
        torch.get_rng_state().numpy().tobytes(),
    )


def _takes_rate_on_device(group: dict[str, Any]) -> bool:
    is_able = group.get("capturable") or group.get("fused")
    return bool(
        is_able and isinstance(group.get("lr"), float) and group["params"] and group["params"][0].is_xla
    )


def _settings_of(optimizer: Optimizer) -> list[Any]:
    settings: list[Any] = []
    for group in optimizer.param_groups:
        apart = ("params", "lr") if _takes_rate_on_device(group) else ("params",)
        settings += [(name, _comparable(value)) for name, value in group.items() if name not in apart]
        settings += [*map(id, group["params"])], [param.requires_grad for param in group["params"]]
    return settings


def _comparable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist() if value.is_cpu else id(value)
    return [*map(_comparable, value)] if isinstance(value, tuple | list) else value


class _Rates:
    """An optimizer's learning rates on the device, so that a scheduler can change them without the step's code."""

    _known: ClassVar[weakref.WeakKeyDictionary[Optimizer, "_Rates"]] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self._sent: dict[int, tuple[float, torch.Tensor]] = {}  # By the group's position.
        self._replaced: list[tuple[dict[str, Any], float]] = []

    @classmethod
    def of(cls, optimizer: Optimizer) -> "_Rates":
        return cls._known.get(optimizer) or cls._known.setdefault(optimizer, cls())

    @classmethod
    def send_all(cls) -> None:
        for optimizer, rates in list(cls._known.items()):
            rates.send(optimizer)

    def send(self, optimizer: Optimizer) -> None:
        for i, group in enumerate(optimizer.param_groups):
            number, tensor = self._sent.get(i, (None, None))
            if _takes_rate_on_device(group) and number != group["lr"]:
                fresh = torch.tensor(group["lr"], dtype=torch.float32, device="cpu")
                self._sent[i] = (
                    group["lr"],
                    fresh.to(group["params"][0].device) if tensor is None else tensor.copy_(fresh),
                )

    def put_in(self, optimizer: Optimizer) -> None:
        self.send(optimizer)
        for i, group in enumerate(optimizer.param_groups):
            if _takes_rate_on_device(group):
                self._replaced.append((group, group["lr"]))
                group["lr"] = self._sent[i][1]

    def take_out(self) -> None:
        while self._replaced:
            group, number = self._replaced.pop()
            group["lr"] = number
