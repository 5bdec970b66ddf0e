"""Exports a model as standard StableHLO, which runs wherever XLA or another StableHLO compiler does."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from torch_xla._internal.export import conversion, files, nesting, specialization
from torch_xla._internal.export.bundle import InputLocation as InputLocation
from torch_xla._internal.export.bundle import StableHLOFunc as StableHLOFunc
from torch_xla._internal.export.bundle import StableHLOFunctionMeta as StableHLOFunctionMeta
from torch_xla._internal.export.bundle import StableHLOJSONSerializer as StableHLOJSONSerializer
from torch_xla._internal.export.bundle import StableHLOModelBundle as StableHLOModelBundle
from torch_xla._internal.export.bundle import VariableSignature as VariableSignature
from torch_xla._internal.export.bundle import VariableType as VariableType
from torch_xla._internal.export.bundle import stablehlo_obj_hook as stablehlo_obj_hook
from torch_xla._internal.interop import mlir


@dataclasses.dataclass
class StableHLOExportOptions:
    """How to export.

    Attributes:
        override_tracing_arguments, override_tracing_kwargs: Inputs to use in place of the program's examples. They
            fix the sizes of its dynamic dimensions, so that the StableHLO has fixed shapes.
        export_weights, save_weights: Without the first the result holds no weights, and without either none are saved.
        include_human_readable_text, inline_all_constant: Have no effect. The text is what is saved, and numbers are
            always a part of it.
        custom_ops_allowed_in_graph: Namespaces of `torch.library`, whose operators become custom calls with names
            like `my.op.default`. Arguments other than tensors go into `backend_config`, as a JSON object.
        export_node_metadata: Not supported.
    """

    include_human_readable_text: bool = True
    override_tracing_arguments: tuple[Any, ...] | None = None
    override_tracing_kwargs: Mapping[str, Any] | None = None
    save_weights: bool = True
    inline_all_constant: bool = True
    export_weights: bool = True
    custom_ops_allowed_in_graph: set[str] = dataclasses.field(default_factory=set)
    export_node_metadata: bool = False


class StableHLOGraphModule:
    """An exported model, with its weights. Calling it records one operator, which has no gradient."""

    def __init__(self, bundle: StableHLOModelBundle) -> None:
        self._bundle = bundle
        self._name_to_stablehlo = {function.meta.name: function for function in bundle.stablehlo_funcs}
        self._uploaded: dict[tuple[int, torch.device], tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes what the model took, on any device, and returns tensors on the xla device.

        Raises:
            ValueError: If a dtype or a size is not one that the model was exported for.
        """
        return self.evaluate(None, args, kwargs)

    def evaluate(
        self, method_name: str | None, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Calls the function of that name, or the only one."""
        function = self._function(method_name)
        meta = function.meta
        inputs = nesting.flatten(meta.input_pytree_spec, (tuple(args), kwargs or {}))
        for position, value in meta.fixed_inputs:
            if isinstance(inputs[position], torch.Tensor) or inputs[position] != value:
                raise ValueError(f"input {position} was exported as {value!r}, but is {inputs[position]!r}")
        on_device = (x.device for x in inputs if isinstance(x, torch.Tensor) and x.device.type == "xla")
        device = next(on_device, torch.empty(0, device="xla").device)
        arguments = [self._argument(location, inputs, device) for location in meta.input_locations]
        sized = specialization.for_arguments(function, arguments)
        results: list[Any] = mlir.import_module(sized.text).call(arguments, sized.result_types)
        for position, value in sized.other_outputs:
            results.insert(position, value)
        return nesting.nest(meta.output_pytree_spec, results)

    def _argument(self, location: InputLocation, inputs: Sequence[Any], device: torch.device) -> torch.Tensor:
        if location.type_ == VariableType.INPUT_ARG:
            given = inputs[location.position]
            if not isinstance(given, torch.Tensor | np.ndarray):
                raise TypeError(f"input {location.position} must be a tensor, but is {given!r}")
            return torch.as_tensor(given).to(device)
        if location.type_ == VariableType.CONSTANT:
            stored = self._bundle.additional_constants[location.position]
        elif location.name in self._bundle.state_dict:
            stored = self._bundle.state_dict[location.name]
        else:
            raise RuntimeError(f"the model was exported without its weights, and lacks {location.name}")
        if (id(stored), device) not in self._uploaded:
            self._uploaded[id(stored), device] = stored, torch.as_tensor(stored).to(device)
        return self._uploaded[id(stored), device][1]

    def _function(self, name: str | None) -> StableHLOFunc:
        if name is not None and name not in self._name_to_stablehlo:
            raise KeyError(f"there is no function {name!r}, only {list(self._name_to_stablehlo)}")
        return self._bundle.stablehlo_funcs[0] if name is None else self._name_to_stablehlo[name]

    def get_stablehlo_text(self, method_name: str | None = None) -> str:
        """Returns the module, whose `main` takes the weights and the inputs."""
        return self._function(method_name).text

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        """Returns the same in StableHLO's portable binary form. It needs jaxlib."""
        return self._function(method_name).bytecode

    def save(
        self, directory_path: str | os.PathLike[str], options: StableHLOExportOptions | None = None
    ) -> None:
        """Writes the model to a folder, in place of any export that is there."""
        keeps_weights = options is None or options.save_weights
        files.save(
            self._bundle if keeps_weights else dataclasses.replace(self._bundle, state_dict={}),
            Path(os.path.expanduser(directory_path)),
        )

    @classmethod
    def load(cls, directory_path: str | os.PathLike[str]) -> "StableHLOGraphModule":
        """Reads what `save` wrote. It loads no pickle.

        Raises:
            ValueError: If a file is missing or damaged, or the format is a later one. The message names the file.
        """
        return cls(files.load(Path(os.path.expanduser(directory_path))))


def exported_program_to_stablehlo(
    exported_model: ExportedProgram, options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    """Converts the result of `torch.export.export`. Its dynamic dimensions stay dynamic.

    If an operator has no one form for all their sizes, a warning names it, and the sizes are the example's.

    The result is a pure function: what the model writes to its buffers or inputs is not kept, and its random
    operators give the same numbers at each call.

    Raises:
        RuntimeError: If an operator has no lowering, or needs its operands' values.
    """
    if not isinstance(exported_model, ExportedProgram):
        raise TypeError(
            f"expected the result of torch.export.export, but got a {type(exported_model).__name__}"
        )
    options = options or StableHLOExportOptions()
    args, kwargs = exported_model.example_inputs or (None, None)
    args = args if options.override_tracing_arguments is None else options.override_tracing_arguments
    kwargs = kwargs if options.override_tracing_kwargs is None else options.override_tracing_kwargs
    if args is None:
        raise ValueError("the program has no example inputs; give override_tracing_arguments")
    inputs = nesting.flatten(nesting.describe(exported_model.call_spec.in_spec), (tuple(args), kwargs or {}))
    if options.export_node_metadata:
        raise NotImplementedError("export_node_metadata is not supported")
    if isinstance(kept := options.custom_ops_allowed_in_graph, str):
        raise TypeError(f"custom_ops_allowed_in_graph must be a set of namespaces, such as {{{kept!r}}}")
    fixes_sizes = (
        options.override_tracing_arguments is not None or options.override_tracing_kwargs is not None
    )
    return StableHLOGraphModule(
        conversion.convert(exported_model, inputs, options.export_weights, kept, fixes_sizes)
    )


def save_as_stablehlo(
    exported_model: ExportedProgram,
    stablehlo_dir: str | os.PathLike[str],
    options: StableHLOExportOptions | None = None,
) -> None:
    """Converts the program and saves it."""
    exported_program_to_stablehlo(exported_model, options).save(stablehlo_dir, options)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module,
    args: Sequence[Any],
    path: str | os.PathLike[str],
    options: StableHLOExportOptions | None = None,
) -> None:
    """Exports `torchmodel(*args)` and saves it."""
    save_as_stablehlo(torch.export.export(torchmodel, tuple(args)), path, options)
