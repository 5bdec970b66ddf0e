"""What an exported model consists of."""

import dataclasses
import enum
import json
from typing import Any

import torch

from torch_xla._internal.export import formulas
from torch_xla._internal.export.dimensions import Dimension, DynamicShapes
from torch_xla._internal.interop import mlir, mlir_bindings


class VariableType(enum.StrEnum):
    """Where an argument of `main` comes from."""

    INPUT_ARG = "input_arg"
    PARAMETER = "parameter"
    CONSTANT = "constant"


@dataclasses.dataclass
class VariableSignature:
    """A tensor's shape, and its dtype by PyTorch's name, such as `"float32"`.

    Attributes:
        dynamic_dims: The axes whose sizes change from call to call. For those, `shape` has the example's.
    """

    shape: list[int]
    dtype: str
    dynamic_dims: list[int] = dataclasses.field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle has no `dynamic_dims`."""
        vars(self).update({"dynamic_dims": []} | state)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "VariableSignature":
        return cls(list(tensor.shape), str(tensor.dtype).removeprefix("torch."))

    @property
    def type(self) -> mlir.Type:
        dtype = vars(torch).get(self.dtype)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{self.dtype!r} is not a dtype")
        return self.shape, dtype


@dataclasses.dataclass
class InputLocation:
    """A parameter or buffer by its name, or one of the model's flattened inputs or constants by its position."""

    type_: VariableType
    position: int = -1
    name: str = ""

    @classmethod
    def parameter(cls, name: str) -> "InputLocation":
        return cls(VariableType.PARAMETER, name=name)

    @classmethod
    def input_arg(cls, position: int) -> "InputLocation":
        return cls(VariableType.INPUT_ARG, position)

    @classmethod
    def constant(cls, position: int) -> "InputLocation":
        return cls(VariableType.CONSTANT, position)


@dataclasses.dataclass
class StableHLOFunctionMeta:
    """How to call a function.

    Attributes:
        input_signature, input_locations: An entry for each argument of `main`.
        output_signature: An entry for each result.
        input_pytree_spec, output_pytree_spec: The nesting of `(args, kwargs)` and of the result, as JSON.
        fixed_inputs, fixed_outputs: The values that are not tensors, each after its flattened position.
        dynamic_shapes: The dynamic dimensions and the sizes that they take, or None if all shapes are fixed.
    """

    name: str
    input_signature: list[VariableSignature]
    output_signature: list[VariableSignature]
    input_locations: list[InputLocation]
    input_pytree_spec: str
    output_pytree_spec: str
    fixed_inputs: list[tuple[int, Any]]
    fixed_outputs: list[tuple[int, Any]]
    dynamic_shapes: DynamicShapes | None = None

    @property
    def unused_inputs(self) -> list[tuple[InputLocation, VariableSignature]]:
        """None, since `main` takes every tensor among the inputs."""
        return []


@dataclasses.dataclass
class StableHLOFunc:
    """A module, as text, whose entry is `main`.

    Attributes:
        template: With dynamic dimensions, the same module with holes for their sizes, which is what Lazuli runs.
    """

    meta: StableHLOFunctionMeta
    text: str
    template: str | None = None

    @property
    def bytecode(self) -> bytes:
        return mlir_bindings.to_bytecode(self.text)


@dataclasses.dataclass
class StableHLOModelBundle:
    """Functions, and the CPU tensors that they take besides the model's inputs."""

    state_dict: dict[str, torch.Tensor]
    additional_constants: list[torch.Tensor]
    stablehlo_funcs: list[StableHLOFunc]


class StableHLOJSONSerializer(json.JSONEncoder):
    """Writes a `StableHLOFunc` or any of its parts, as in `json.dumps(meta, cls=StableHLOJSONSerializer)`."""

    def default(self, obj: Any) -> Any:
        """Returns a dataclass's fields by name. Those of dynamic dimensions are left out if there are none."""
        if not dataclasses.is_dataclass(type(obj)):
            return super().default(obj)
        fields = {field.name: getattr(obj, field.name) for field in dataclasses.fields(obj)}
        return {name: value for name, value in fields.items() if value or name not in _ONLY_IF_DYNAMIC}


def stablehlo_obj_hook(dct: dict[str, Any]) -> Any:
    """Reads those back, as in `json.loads(text, object_hook=stablehlo_obj_hook)`. Any other object stays a dict."""
    for kind in (
        StableHLOFunc,
        StableHLOFunctionMeta,
        VariableSignature,
        InputLocation,
        DynamicShapes,
        Dimension,
    ):
        names = {field.name for field in dataclasses.fields(kind)}
        if names - _ONLY_IF_DYNAMIC <= dct.keys() <= names:
            fields = {name: _FIELD_READERS.get(name, lambda same: same)(value) for name, value in dct.items()}
            return kind(**fields)
    return dct


def _pairs(lists: list[list[Any]]) -> list[tuple[Any, ...]]:
    return list(map(tuple, lists))


def _formulas(lists: list[Any]) -> list[Any]:
    return list(map(formulas.from_json, lists))


_ONLY_IF_DYNAMIC = {"dynamic_dims", "dynamic_shapes", "template"}
_FIELD_READERS: dict[str, Any] = {
    "type_": VariableType,
    "rest": formulas.from_json,
    **dict.fromkeys(("fixed_inputs", "fixed_outputs"), _pairs),
    **dict.fromkeys(
        ("input_shapes", "output_shapes", "conditions", "number_outputs", "template_numbers"), _formulas
    ),
}
