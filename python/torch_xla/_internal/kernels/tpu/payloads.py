"""A Pallas kernel as the payload of a TPU's custom call, which its caller makes with operands of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla._internal.device import platforms
from torch_xla._internal.interop import custom_calls, jax_calls, jax_lowering, mlir, mlir_bindings
from torch_xla._internal.tracing.structure import Structure

_TARGET = "tpu_custom_call"
# What a payload is made for where there is no TPU.
_ABSENT_TPU = platforms.Platform("tpu", "TPU v6 lite", 1)


class Payload(str):
    """It remembers its kernel, so that other devices can interpret that."""

    kernel: Callable[..., Any] | None = None
    operands: list[mlir.Type]
    results: list[mlir.Type]
    # Those of JAX's own call, such as its aliases.
    attributes: dict[str, str]

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


_payloads = jax_calls.Traces[Payload]("trace_pallas_cache_hit")


def trace(
    kernel: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], static: Mapping[str, Any]
) -> Payload:
    """`static` has the arguments for `jax.jit` that say which are static."""
    jax = jax_lowering.import_jax("trace_pallas")
    platform = platforms.current() if platforms.current().name == "tpu" else _ABSENT_TPU
    args, kwargs = jax.tree.map(
        lambda x: jax_lowering.shape_of(x) if isinstance(x, Tensor) else x, (args, kwargs)
    )

    def make() -> Payload:
        return _payload_of(
            jax_lowering.lower("trace_pallas", jax.jit(kernel, **static), args, kwargs, platform)
        )

    try:
        key = platform, jax_lowering.modes(jax), Structure.split((args, kwargs, static))[0].key
    except TypeError:  # Such as for an array.
        return make()
    return _payloads.get(kernel, key, make)


def first_in(module: Any) -> str | None:
    """The payload of the first TPU kernel in one of jaxlib's modules."""
    return next(
        (call.attributes["backend_config"].value for call in mlir_bindings.custom_calls(module, _TARGET)),
        None,
    )


def _payload_of(lowering: jax_lowering.Lowering) -> Payload:
    calls = mlir_bindings.custom_calls(lowering.module, _TARGET)
    if len(calls) != 1:
        raise ValueError(
            f"trace_pallas: the function must call one Pallas kernel for a TPU, without interpret=True, but calls "
            f"{len(calls)}; make_kernel_from_pallas takes any function"
        )
    attributes = calls[0].attributes
    payload = Payload(attributes["backend_config"].value)
    kept = "kernel_name", "output_operand_aliases", "mhlo.frontend_attributes"
    payload.attributes = {name: str(attributes[name]) for name in kept if name in attributes}
    equation = jax_lowering.first_kernel(lowering.jaxpr)
    if equation is None:  # Before JAX 0.10, a `core_map` becomes one only as it is lowered.
        return payload
    primitive, parameters = equation.primitive, equation.params
    payload.kernel = lambda *operands: primitive.bind(*operands, **parameters)
    payload.operands, payload.results = (
        [(x.aval.shape, getattr(torch, x.aval.dtype.name)) for x in values]
        for values in (equation.invars, equation.outvars)
    )
    return payload


def custom_call(
    inputs: Sequence[Tensor], payload: str, shapes: Sequence[Sequence[int]], dtypes: Sequence[torch.dtype]
) -> list[Tensor]:
    """Records a kernel's call on its operands, and returns results of these shapes and dtypes."""
    caller = "_xla_tpu_custom_call"
    results = custom_calls.kernel_results(caller, inputs, shapes, dtypes)
    if platforms.current().name == "tpu":
        attributes = payload.attributes if isinstance(payload, Payload) else {}
        text = {"backend_config": mlir.attribute(payload), "api_version": "1 : i32", **attributes}
        return custom_calls.record_kernel(_TARGET, inputs, results, text)
    if not isinstance(payload, Payload) or payload.kernel is None:
        raise NotImplementedError(
            f"{caller}: only a TPU compiles a payload; other devices interpret one that comes from trace_pallas"
        )
    for kind, given, expected in (
        ("operands", mlir.types_of(inputs), payload.operands),
        ("results", results, payload.results),
    ):
        if given != expected:
            raise ValueError(
                f"{caller}: the kernel's {kind} are {mlir.spelled(expected)}, but got {mlir.spelled(given)}"
            )
    return list(jax_calls.traced(caller, payload.kernel, inputs, {}).record())
