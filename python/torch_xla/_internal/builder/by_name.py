"""The methods of `Op`, under the names that XLA's own builder has for them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from torch_xla._internal.builder.computations import Builder
from torch_xla._internal.builder.op import Op
from torch_xla._internal.builder.shapes import Shape

# The others are the same words, as `dynamic_slice` is `DynamicSlice`.
_METHODS = {
    "BitcastConvert": "bitcast",
    "Convert": "cast",
    "Div": "__truediv__",
    "Dot": "__matmul__",
    "ErfInv": "erfinf",
    "Not": "__invert__",
    "Rem": "__mod__",
    "ShiftLeft": "__lshift__",
    "ShiftRight": "__rshift__",
    "TriangularSolve": "triangualr_solve",
    "While": "while_loop",
} | {name: f"__{name.lower()}__" for name in "Add Sub Mul Pow Neg And Or Xor Eq Ne Lt Le Gt Ge".split()}  # noqa: SIM905
_TAKE_A_LIST = ("Call", "ConcatInDim", "Map", "Sort", "Tuple")


def _method(caller: str, name: str) -> Callable[..., Op]:
    words = re.findall("[A-Z][^A-Z]*", name)
    method: Callable[..., Op] | None = getattr(Op, _METHODS.get(name) or "_".join(words).lower(), None)
    if method is None:
        raise ValueError(
            f"{caller}: there is no operation {name!r}; the methods of Op are all that there are"
        )
    return method


def mkop(name: str, ops: Sequence[Any], **kwargs: Any) -> Op:
    """Applies an operation, such as `"Gather"`, to the `op` of each operand. The keywords are its method's."""
    builder = kwargs.pop("builder", None)
    method, operands = _method("mkop", name), [Op(each, builder) for each in ops]
    if "start_indices" in kwargs and name.startswith("Dynamic"):
        kwargs["start_indices"] = [
            each if isinstance(each, Op) else Op(each) for each in kwargs["start_indices"]
        ]
    return method(ops=operands, **kwargs) if name in _TAKE_A_LIST else method(*operands, **kwargs)


def mkleaf(name: str, builder: Builder, **kwargs: Any) -> Op:
    """Makes a `"Constant"` or an `"Iota"`. The keywords are those of its method of `Op`."""
    if "shape" in kwargs and not isinstance(kwargs["shape"], Shape):
        kwargs["shape"] = Shape(kwargs["shape"])
    return _method("mkleaf", name)(builder, **kwargs)
