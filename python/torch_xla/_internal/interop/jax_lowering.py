"""Has JAX lower a function for a platform that it need not see. What is used here of JAX's private side is in all
its releases from 0.8.1."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_xla._internal.device.platforms import Platform
from torch_xla._internal.interop import gpu_calls

# With their modules. The second is behind `pallas.kernel`, from JAX 0.10.
_KERNEL_PRIMITIVES = {"pallas_call": "jax._src.pallas.pallas_call", "mpmd_map": "jax._src.pallas.mpmd"}
_PALLAS_TRITON = "jax._src.pallas.triton.core"
_CALLBACK = re.compile(r"custom_call @xla_(?:ffi_)?(?:partitioned_)?python_\w+_callback")
_SKIP_MEGASCALE = "SKIP_MEGASCALE_PJRT_CLIENT"


def has_jax() -> bool:
    return importlib.util.find_spec("jax") is not None


def import_jax(caller: str) -> Any:
    try:
        return importlib.import_module("jax")
    except ImportError as error:
        raise ImportError(f"{caller} needs JAX: pip install jax") from error


@contextlib.contextmanager
def beside_the_runtime() -> Iterator[None]:
    """If JAX starts libtpu too, that must not wait for the job's other slices a second time."""
    if _SKIP_MEGASCALE in os.environ:
        yield
        return
    os.environ[_SKIP_MEGASCALE] = "true"
    try:
        yield
    finally:
        os.environ.pop(_SKIP_MEGASCALE, None)


def dtype_of(dtype: torch.dtype) -> Any:
    return import_jax("a JAX dtype").numpy.dtype(str(dtype).removeprefix("torch."))


def shape_of(tensor: torch.Tensor) -> Any:
    return import_jax("a JAX shape").ShapeDtypeStruct(tuple(tensor.shape), dtype_of(tensor.dtype))


def modes(jax: Any) -> Hashable:
    """Those of JAX's settings that programs switch between calls."""
    return jax.config.jax_default_matmul_precision, jax.config.jax_enable_x64


@dataclasses.dataclass(frozen=True)
class Lowering:
    jaxpr: Any
    module: Any
    results: Any  # Nested as the function returns them, with shapes and dtypes.


def lower(
    caller: str, jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any], platform: Platform
) -> Lowering:
    """Arrays are given by their shapes. Pallas kernels that the platform cannot compile become loops of StableHLO."""
    jax = import_jax(caller)
    # Without its 64-bit mode, JAX would take these for 32-bit arrays.
    is_wide = any(
        isinstance(x, jax.ShapeDtypeStruct) and x.dtype.name in ("int64", "uint64", "float64", "complex128")
        for x in jax.tree.leaves((args, kwargs))
    )
    with contextlib.ExitStack() as contexts:
        contexts.enter_context(beside_the_runtime())
        # A kernel's payload has its locations, and its callers' lines would make each a program of its own.
        contexts.enter_context(jax._src.config.include_full_tracebacks_in_locations(False))
        if is_wide:
            contexts.enter_context(jax.enable_x64(True))
        if platform.model and not sees(jax, platform):
            contexts.enter_context(jax.sharding.use_abstract_mesh(_mesh_that_describes(jax, platform)))
        traced = jitted.trace(*args, **kwargs)
        parameters = jax._src.interpreters.mlir.LoweringParameters(
            override_lowering_rules=_rules_for_kernels(jax, platform), hoist_constants_as_args=False
        )
        lowered = traced.lower(lowering_platforms=(platform.name,), _private_parameters=parameters)
    if _CALLBACK.search(lowered.as_text()):
        raise NotImplementedError(
            f"{caller}: the function calls back into Python, as debug_print and Pallas's InterpretParams do, but JAX "
            "only traces it; leave those out"
        )
    gpu_calls.adapt(caller, module := lowered.compiler_ir("stablehlo"))
    return Lowering(traced.jaxpr, module, lowered.out_info)


def sees(jax: Any, platform: Platform) -> bool:
    return bool(jax.devices()[0].device_kind == platform.model)


def _mesh_that_describes(jax: Any, platform: Platform) -> Any:
    """Pallas asks the mesh which chip it lowers for, and otherwise JAX's own first device."""
    facts = {"device_kind": platform.model, "num_cores": platform.cores, "platform": platform.name}
    known = {field.name: facts[field.name] for field in dataclasses.fields(jax.sharding.AbstractDevice)}
    return jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(**known))


def _rules_for_kernels(jax: Any, platform: Platform) -> Any:
    """JAX's own switch to the interpreter would miss a `pallas_call` that was made before the trace."""

    def rule(primitive: Any, context: Any, *operands: Any, **call: Any) -> Any:
        own_rule = jax._src.interpreters.mlir._lowerings[primitive].rule
        call |= _changes_to(call, platform)
        if call["interpret"] and call.get("mesh") is not None and jax.__version_info__ < (0, 10):
            raise NotImplementedError(
                f"JAX {jax.__version__} interprets pallas.kernel and core_map wrongly: pip install 'jax>=0.10'"
            )
        return own_rule(context, *operands, **call)

    imported = {name: sys.modules[path] for name, path in _KERNEL_PRIMITIVES.items() if path in sys.modules}
    primitives = (getattr(module, f"{name}_p") for name, module in imported.items())
    return tuple((primitive, functools.partial(rule, primitive)) for primitive in primitives)


def _changes_to(call: Mapping[str, Any], platform: Platform) -> dict[str, Any]:
    if call["interpret"] or platform.name == "cpu":
        return {"interpret": True}
    author = _platform_of(call)
    if author == platform.name or (author is None and platform.name == "tpu"):
        return {}
    if author is None and importlib.util.find_spec("jax._src.pallas.triton"):
        # Triton takes any kernel of plain blocks. JAX 0.8 chooses it by itself, and has a mapping here.
        is_default = call["compiler_params"] is None
        return (
            {"compiler_params": importlib.import_module(_PALLAS_TRITON).CompilerParams()}
            if is_default
            else {}
        )
    warnings.warn(
        f"the Pallas kernel {_body_of(call).debug_info.func_name} is not one that this JAX compiles for "
        f"{platform.name}, so it runs through Pallas's interpreter, which is slow",
        stacklevel=1,
    )
    return {"interpret": True}


def _body_of(call: Mapping[str, Any]) -> Any:
    return call["jaxpr"] if "jaxpr" in call else call["jaxprs"][0]


def _platform_of(call: Mapping[str, Any]) -> str | None:
    """That whose options, cores or kinds of memory the kernel names, if any."""
    options = call["compiler_params"]
    named = [
        *(options.values() if hasattr(options, "values") else [options]),
        *(getattr(ref.aval, "memory_space", None) for ref in _body_of(call).invars),
        *call.get("meshes", [call.get("mesh")]),
    ]
    backends = {part for each in named for part in type(each).__module__.split(".")} | {call.get("backend")}
    if backends & {"triton", "mosaic_gpu"}:
        return "cuda"
    return "tpu" if backends & {"mosaic", "mosaic_tpu"} else None


def first_kernel(jaxpr: Any) -> Any:
    """The first equation that calls a Pallas kernel, at any depth, or None."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in _KERNEL_PRIMITIVES:
            return equation
        for inner in importlib.import_module("jax._src.core").jaxprs_in_params(equation.params):
            if found := first_kernel(inner):
                return found
    return None
