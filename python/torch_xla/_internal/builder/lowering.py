"""`_XLAC.lowering`, through which tracers take the pending work behind tensors as an HLO module."""

import functools
from collections.abc import Sequence

from torch import Tensor

from torch_xla import _XLAC
from torch_xla._internal.interop import hlo_proto, mlir

_MODULE_FIELD = 1  # Of xla.HloProto.


class LoweringContext:
    """The module's parameters are the device's data that the tensors depend on. Python's numbers are constants."""

    def __init__(self, name: str = "PyLoweringContext") -> None:
        self._name = name
        self._stablehlo: str | None = None
        self._parameters: list[Tensor] = []

    def set_name_string(self, name: str) -> None:
        self._name = name

    def get_name_string(self) -> str:
        return self._name

    def build(self, tensors: Sequence[Tensor]) -> None:
        """Takes the work as it stands. Runs nothing, and leaves it pending."""
        self._stablehlo, self._parameters = _XLAC.pending_module(list(tensors))

    def hlo(self) -> bytes:
        """Returns the serialized `xla.HloModuleProto`, before any of XLA's passes. Its result is a tuple."""
        if self._stablehlo is None:
            raise RuntimeError("LoweringContext: call build first")
        return module_proto(self._stablehlo.replace("@lazuli", f"@{mlir.attribute(self._name)}", 1))

    def hlo_text(self) -> str:
        """Returns that in the text form of Protocol Buffers."""
        return hlo_proto.to_text(self.hlo())

    def hlo_json(self) -> str:
        """Returns that as JSON."""
        return hlo_proto.to_json(self.hlo())

    def device_parameter_id_tensor_mapping(self) -> dict[int, Tensor]:
        """Returns each parameter's value by its number, on the device."""
        return {number: tensor.clone() for number, tensor in enumerate(self._parameters)}

    def parameter_id_tensor_mapping(self) -> dict[int, Tensor]:
        """Returns each parameter's value by its number, on the CPU."""
        return {number: tensor.cpu() for number, tensor in enumerate(self._parameters)}

    def tensor_parameter_id(self, tensor: Tensor) -> int:
        """Returns the number of the parameter that holds this tensor's storage, or -1."""
        *handles, wanted = _XLAC._get_tensors_handle([*self._parameters, tensor])
        return handles.index(wanted) if wanted in handles else -1


@functools.lru_cache(1)
def module_proto(stablehlo: str) -> bytes:
    """Each conversion compiles, and gives the module another id."""
    return _XLAC.Message(_XLAC.hlo_proto(stablehlo)).data(_MODULE_FIELD)
