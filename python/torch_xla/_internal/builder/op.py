"""A value in a computation. Its methods are XLA's operations, with XLA's meanings."""

from __future__ import annotations

import builtins
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from torch_xla import _XLAC
from torch_xla._internal.builder import indexing, shapes, windows
from torch_xla._internal.builder.computations import Builder, Computation, placeholder
from torch_xla._internal.builder.shapes import Shape
from torch_xla._internal.builder.windows import Padding
from torch_xla._internal.interop import mlir

_Body = Computation | Callable[..., Any]
_Ints = Sequence[int]
# By tensor, since `Op(x.op)` must find the parameters of `x`. Weak, since a builder holds those.
_builders = WeakIdKeyDictionary()


def _on_tensors(function: Any, *names: str) -> Callable[..., Op]:
    """`names` are the keywords of the other operands."""

    def method(self: Op, *others: Op, **named: Op) -> Op:
        if named and named.keys() != set(names[len(others) :]):
            raise TypeError(
                f"expected the operands {names}, but got {len(others)} and the keywords {tuple(named)}"
            )
        others += tuple(named[name] for name in names[len(others) :] if named)
        if not all(isinstance(other, Op) for other in others):
            raise TypeError("an Op combines only with other Ops; make a number one with scalar_like")
        return self._new(function(self.op, *(other.op for other in others)))

    return method


def _plain(operation: str, *operands: Tensor, shape: _Ints | None = None, attributes: str = "") -> Tensor:
    """With the first operand's dtype, and by default its shape."""
    result = operands[0].shape if shape is None else shape, operands[0].dtype
    return _XLAC.record_foreign(operation, operands, [result], attributes)[0]


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() or x.is_complex() else "trunc")


def create_computation(
    name: str, fn: Callable[..., Op], shapes: Sequence[Shape], **kwargs: Any
) -> Computation:
    """Returns the computation `fn(*parameters, **kwargs)`, for parameters of these shapes."""
    builder = Builder(name)
    return fn(*(mkparam(builder, i, shape) for i, shape in enumerate(shapes)), **kwargs).build(name)


def mkparam(builder: Builder, param_no: int, shape: Shape) -> Op:
    """Returns a new parameter of the builder's computation."""
    builder.parameters[param_no] = placeholder(shape)
    return Op(builder.parameters[param_no], builder)


class Op:
    """An array or a tuple. `op` is the tensor, or the tuple of them, that it stands for."""

    def __init__(self, op: Any, builder: Builder | None = None) -> None:
        tensors = [each for each in tree_leaves(op) if isinstance(each, Tensor)]
        known = (_builders[each]() for each in tensors if each in _builders)
        self.op, self._builder = op, builder or next(filter(None, known), None) or Builder("")
        _builders.update((each, weakref.ref(self._builder)) for each in tensors)

    def _new(self, value: Any) -> Op:
        return Op(value, self._builder)

    def shape(self) -> Shape:
        return shapes.shape_of(self.op)

    def builder(self) -> Builder:
        return self._builder

    def build(self, name: str) -> Computation:
        """Returns the computation whose result this is."""
        return Computation(name, self._builder, self.op)

    to_torch_type, from_torch_type = staticmethod(shapes.to_torch_type), staticmethod(shapes.from_torch_type)

    __add__, __sub__, __mul__, __truediv__ = map(_on_tensors, (torch.add, torch.sub, torch.mul, _divide))
    __matmul__, __pow__, __mod__, __neg__ = map(_on_tensors, (torch.matmul, torch.pow, torch.fmod, torch.neg))
    __and__, __or__, __xor__ = map(_on_tensors, (torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor))
    __lshift__, __rshift__ = map(_on_tensors, (torch.bitwise_left_shift, torch.bitwise_right_shift))
    __lt__, __le__, __gt__, __ge__ = map(_on_tensors, (torch.lt, torch.le, torch.gt, torch.ge))
    __eq__, __ne__, __invert__ = map(_on_tensors, (torch.eq, torch.ne, torch.bitwise_not))  # type: ignore[assignment]
    sin, cos, tan, asin, acos, atan = map(
        _on_tensors, (torch.sin, torch.cos, torch.tan, torch.asin, torch.acos, torch.atan)
    )
    sinh, cosh, tanh = map(_on_tensors, (torch.sinh, torch.cosh, torch.tanh))
    exp, expm1, log, log1p = map(_on_tensors, (torch.exp, torch.expm1, torch.log, torch.log1p))
    sqrt, rsqrt, ceil, floor = map(_on_tensors, (torch.sqrt, torch.rsqrt, torch.ceil, torch.floor))
    erf, erfc, erfinf = map(_on_tensors, (torch.erf, torch.erfc, torch.erfinv))
    real, imag, conj = map(_on_tensors, (torch.real, torch.imag, torch.conj))
    max, min, atan2 = (_on_tensors(each, "other") for each in (torch.maximum, torch.minimum, torch.atan2))
    clamp = _on_tensors(torch.clamp, "min_value", "max_value")
    select = _on_tensors(torch.where, "true_value", "false_value")
    zeros_like, ones_like = map(_on_tensors, (torch.zeros_like, torch.ones_like))
    clz = _on_tensors(functools.partial(_plain, "stablehlo.count_leading_zeros"))

    @classmethod
    def constant(cls, builder: Builder, value: Tensor) -> Op:
        if value.dim() == 0:
            return cls(torch.full((), value.item(), dtype=value.dtype, device="xla"), builder)
        return cls(value.to("xla"), builder)

    @classmethod
    def scalar(cls, builder: Builder, value: Any, dtype: str | None = None) -> Op:
        return cls.constant(builder, torch.tensor(value, dtype=cls.to_torch_type(dtype), device="cpu"))

    @classmethod
    def zero(cls, builder: Builder, dtype: str | None = None) -> Op:
        return cls.scalar(builder, 0, dtype)

    @classmethod
    def one(cls, builder: Builder, dtype: str | None = None) -> Op:
        return cls.scalar(builder, 1, dtype)

    @classmethod
    def iota(cls, builder: Builder, shape: Shape, iota_dimension: int) -> Op:
        steps = torch.arange(shape.sizes[iota_dimension], device="xla").to(cls.to_torch_type(shape.dtype))
        return cls(steps, builder).broadcast_in_dim(shape.sizes, [iota_dimension])

    def scalar_like(self, value: Any) -> Op:
        return self._new(torch.full_like(self.op, value))

    def get_dimension_size(self, dimension: int) -> Op:
        return self.scalar(self._builder, self.op.shape[dimension], shapes.Type.S32)

    def cast(self, to_type: str) -> Op:
        return self._new(self.op.to(self.to_torch_type(to_type)))

    def bitcast(self, to_type: str) -> Op:
        return self._new(self.op.view(self.to_torch_type(to_type)))

    def reshape(
        self, sizes: _Ints, dimensions: _Ints | None = None, inferred_dimension: int | None = None
    ) -> Op:
        return self._new((self if dimensions is None else self.transpose(dimensions)).op.reshape(sizes))

    def transpose(self, permutation: _Ints) -> Op:
        return self._new(self.op.permute(permutation))

    def rev(self, dimensions: _Ints) -> Op:
        return self._new(self.op.flip(dimensions))

    def broadcast(self, sizes: _Ints) -> Op:
        return self._new(self.op.expand([*sizes, *self.op.shape]))

    def broadcast_in_dim(self, sizes: _Ints, dimensions: _Ints) -> Op:
        padded = self.op.reshape([*self.op.shape, *[1] * (len(sizes) - len(dimensions))])
        return self._new(padded.movedim([*range(len(dimensions))], [*dimensions]).expand(sizes))

    def slice(self, start_indices: _Ints, limit_indices: _Ints, strides: _Ints | None = None) -> Op:
        ranges = map(builtins.slice, start_indices, limit_indices, strides or [1] * len(start_indices))
        return self._new(self.op[(*ranges,)])

    def slice_in_dim(self, start_index: int, limit_index: int, dimno: int, stride: int = 1) -> Op:
        return self._new(torch.ops.aten.slice(self.op, dimno, start_index, limit_index, stride))

    def dynamic_slice(self, start_indices: Sequence[Op], slice_sizes: _Ints) -> Op:
        starts, sizes = (x.op for x in start_indices), f"slice_sizes = {mlir.array(slice_sizes)}"
        return self._new(
            _plain("stablehlo.dynamic_slice", self.op, *starts, shape=slice_sizes, attributes=sizes)
        )

    def dynamic_update_slice(self, update: Op, start_indices: Sequence[Op]) -> Op:
        return self._new(
            _plain("stablehlo.dynamic_update_slice", self.op, update.op, *(x.op for x in start_indices))
        )

    def gather(
        self,
        start_indices: Op,
        offset_dims: _Ints,
        collapsed_slice_dims: _Ints,
        start_index_map: _Ints,
        index_vector_dim: int,
        indices_are_sorted: bool | None = None,
        slice_sizes: _Ints | None = None,
    ) -> Op:
        """By default a slice has one element along the indexed and collapsed dimensions, and all along the others."""
        if slice_sizes is None:
            narrow = {*start_index_map, *collapsed_slice_dims}
            slice_sizes = [1 if axis in narrow else size for axis, size in enumerate(self.op.shape)]
        numbers = offset_dims, collapsed_slice_dims, start_index_map, index_vector_dim
        return self._new(indexing.gather(self.op, start_indices.op, *numbers, slice_sizes))

    def scatter(
        self,
        scatter_indices: Op,
        updates: Op,
        computation: _Body,
        update_window_dims: _Ints,
        inserted_window_dims: _Ints,
        scatter_dims_to_operand_dims: _Ints,
        index_vector_dim: int,
        indices_are_sorted: bool | None = None,
        unique_indices: bool | None = None,
    ) -> Op:
        """The computation takes an element and its update. The last two arguments are hints, and have no effect."""
        combine = self._of_scalars("scatter", computation, [self] * 2)
        numbers = update_window_dims, inserted_window_dims, scatter_dims_to_operand_dims, index_vector_dim
        return self._new(indexing.scatter((self.op, scatter_indices.op, updates.op), combine, *numbers))

    def pad(self, value: Op, config: Sequence[_Ints]) -> Op:
        """`config` has the amounts before, after and between the elements of each dimension."""
        shape = [
            n + low + high + builtins.max(n - 1, 0) * gap
            for n, (low, high, gap) in zip(self.op.shape, config, strict=True)
        ]
        names = "edge_padding_low", "edge_padding_high", "interior_padding"
        amounts = ", ".join(
            f"{name} = {mlir.array(each[i] for each in config)}" for i, name in enumerate(names)
        )
        return self._new(_plain("stablehlo.pad", self.op, value.op, shape=shape, attributes=amounts))

    @classmethod
    def concat_in_dim(cls, ops: Sequence[Op], dimension: int, builder: Builder | None = None) -> Op:
        return ops[0]._new(torch.cat([x.op for x in ops], dimension))

    @classmethod
    def tuple(cls, ops: Sequence[Op], builder: Builder | None = None) -> Op:
        return cls((*(x.op for x in ops),), ops[0]._builder if ops else builder)

    def get_tuple_element(self, index: int) -> Op:
        self.shape().tuple_shape(index)
        return self._new(self.op[index])

    def triangualr_solve(
        self,
        b: Op,
        left_side: bool | None = None,
        lower: bool | None = None,
        unit_diagonal: bool | None = None,
        transpose_a: bool | None = None,
    ) -> Op:
        """Spelled as torch_xla spells it."""
        flags = {"left_side": left_side, "lower": lower, "unit_diagonal": unit_diagonal}
        attributes = "".join(f"{name} = {mlir.attribute(bool(flag))}, " for name, flag in flags.items())
        attributes += f"transpose_a = #stablehlo<transpose {'TRANSPOSE' if transpose_a else 'NO_TRANSPOSE'}>"
        return self._new(
            _plain("stablehlo.triangular_solve", self.op, b.op, shape=b.op.shape, attributes=attributes)
        )

    @classmethod
    def wrap_function(cls, fn: Callable[..., Any]) -> Callable[..., Op]:
        """Returns `fn` with a lone tuple as its arguments, and with a sequence of results as a tuple."""

        def on_tuples(*args: Op, **kwargs: Any) -> Op:
            if len(args) == 1 and args[0].shape().is_tuple():
                args = (*map(args[0]._new, args[0].op),)
            result = fn(*args, **kwargs)
            return result if isinstance(result, Op) else cls.tuple(result)

        return on_tuples

    @classmethod
    def make_computation(
        cls, name: str, computation: _Body, args_or_shapes: Sequence[Op | Shape], **kwargs: Any
    ) -> Computation:
        """Returns a computation as it is, and makes one of a function."""
        if isinstance(computation, Computation):
            return computation
        given = [x.shape() if isinstance(x, Op) else x for x in args_or_shapes]
        return create_computation(name, cls.wrap_function(computation), given, **kwargs)

    @classmethod
    def call(cls, computation: _Body, ops: Sequence[Op], builder: Builder | None = None) -> Op:
        return cls(
            cls.make_computation("call", computation, ops)(*(x.op for x in ops)),
            ops[0]._builder if ops else builder,
        )

    def conditional(
        self, true_operand: Op, false_operand: Op, true_computation: _Body, false_computation: _Body
    ) -> Op:
        """Both branches are computed, and this bool picks one."""
        chosen, other = (
            self.call(true_computation, [true_operand]),
            self.call(false_computation, [false_operand]),
        )
        return self._new(tree_map(functools.partial(torch.where, self.op), chosen.op, other.op))

    def mkconditional(self, ops: Sequence[Op], true_fn: _Body, false_fn: _Body, **kwargs: Any) -> Op:
        return self.conditional(self.tuple(ops), self.tuple(ops), true_fn, false_fn)

    def while_loop(self, condition_computation: _Body, body_computation: _Body) -> Op:
        test, body = (
            self.make_computation("while_loop", each, [self])
            for each in (condition_computation, body_computation)
        )
        return self._new(
            body.nest(
                _XLAC.while_loop(
                    test.function, body.function, tree_leaves(self.op), test.constants, body.constants
                )
            )
        )

    @classmethod
    def mkwhile(cls, ops: Sequence[Op], condition_fn: _Body, body_fn: _Body, **kwargs: Any) -> Op:
        return cls.tuple(ops).while_loop(condition_fn, body_fn)

    @classmethod
    def _of_scalars(cls, name: str, computation: _Body, ops: Sequence[Op]) -> Computation:
        return cls.make_computation(name, computation, [x.shape().as_scalar() for x in ops])

    def reduce(self, init_value: Op, computation: _Body, dimensions: _Ints) -> Op:
        kept = [size for i, size in enumerate(self.op.shape) if i not in dimensions]
        body, attributes = (
            self._of_scalars("reduce", computation, [self] * 2),
            f"dimensions = {mlir.array(dimensions)}",
        )
        return self._new(
            *windows.with_regions(
                "reduce", [self.op, init_value.op], [(kept, self.op.dtype)], attributes, body
            )
        )

    def reduce_all(self, init_value: Op, computation: _Body) -> Op:
        return self.reduce(init_value, computation, range(self.op.dim()))

    @classmethod
    def map(
        cls,
        ops: Sequence[Op],
        computation: _Body,
        dimensions: _Ints,
        static_operands: Sequence[Op] = (),
        builder: Builder | None = None,
    ) -> Op:
        if static_operands:
            raise NotImplementedError("map: XLA has no static operands")
        body, flat = cls._of_scalars("map", computation, ops), [x.op.flatten() for x in ops]
        (result,) = _XLAC.scan(body.function, [], flat, body.constants, len(flat[0]), False)
        return ops[0]._new(result.view(ops[0].op.shape))

    @classmethod
    def sort(
        cls, ops: Sequence[Op], comparator: _Body, dimension: int | None = None, is_stable: bool | None = None
    ) -> Op:
        """The comparator takes two elements of each array in turn."""
        tensors, body = (
            [x.op for x in ops],
            cls._of_scalars("sort", comparator, [x for x in ops for _ in range(2)]),
        )
        axis = -1 if dimension is None else dimension
        attributes = f"dimension = {axis:d} : i64, is_stable = {mlir.attribute(bool(is_stable))}"
        results = windows.with_regions("sort", tensors, mlir.types_of(tensors), attributes, body)
        return ops[0]._new(results[0] if len(ops) == 1 else (*results,))

    def reduce_window(
        self,
        init_value: Op,
        computation: _Body,
        window_dimensions: _Ints,
        window_strides: _Ints,
        padding: Padding = "valid",
    ) -> Op:
        body = self._of_scalars("reduce_window", computation, [self] * 2)
        return self._new(
            windows.reduce_window(self.op, init_value.op, body, window_dimensions, window_strides, padding)
        )

    def max_pool(
        self,
        kernel_size: _Ints,
        stride: _Ints,
        batch_dimension: int,
        feature_dimension: int,
        spatial_dimensions: _Ints,
        padding: Padding = "valid",
    ) -> Op:
        """`kernel_size` and `stride` have an entry for every dimension."""
        lowest = -torch.inf if self.op.is_floating_point() else torch.iinfo(self.op.dtype).min
        return self.reduce_window(
            self.scalar(self._builder, lowest, self.shape().dtype), Op.max, kernel_size, stride, padding
        )

    def select_and_scatter(
        self,
        source: Op,
        init_value: Op,
        window_dimensions: _Ints,
        window_strides: _Ints,
        select_computation: _Body,
        scatter_computation: _Body,
        padding: Padding = "valid",
    ) -> Op:
        bodies = (
            self._of_scalars("select_and_scatter", each, [self] * 2)
            for each in (select_computation, scatter_computation)
        )
        _, attributes = windows.slide(self.op.shape, window_dimensions, window_strides, padding)
        attributes += f", window_dimensions = {mlir.array(window_dimensions)}"
        operands = self.op, source.op, init_value.op
        return self._new(
            *windows.with_regions(
                "select_and_scatter", operands, mlir.types_of([self.op]), attributes, *bodies
            )
        )

    select_and_scatter_with_general_padding = select_and_scatter

    def conv(
        self,
        kernel: Op,
        window_strides: _Ints,
        feature_group_count: int = 1,
        batch_group_count: int = 1,
        padding: Padding = "valid",
        precision_config: Any = None,
    ) -> Op:
        """The dimensions are in PyTorch's order."""
        ones, axes = [1] * len(window_strides), [range(self.op.dim())] * 3
        return self._new(
            windows.convolve(
                self.op,
                kernel.op,
                window_strides,
                padding,
                (ones, ones),
                axes,
                feature_group_count,
                batch_group_count,
            )
        )

    def conv_with_general_padding(
        self,
        kernel: Op,
        window_strides: _Ints,
        padding: Padding,
        feature_group_count: int = 1,
        batch_group_count: int = 1,
        precision_config: Any = None,
    ) -> Op:
        return self.conv(kernel, window_strides, feature_group_count, batch_group_count, padding)

    def conv_with_general_dimensions(
        self, kernel: Op, window_strides: _Ints, *dimensions: Any, padding: Padding = "valid", **options: Any
    ) -> Op:
        axes, rest = dimensions[:9], dimensions[9:]  # The padding may come by position too.
        return self.conv_general(
            kernel, window_strides, *(rest[:1] or [padding]), *axes, *rest[1:], **options
        )

    def conv_general(
        self, kernel: Op, window_strides: _Ints, padding: Padding, *dimensions: Any, **options: Any
    ) -> Op:
        ones = [1] * len(window_strides)
        return self.conv_general_dilated(kernel, window_strides, padding, ones, ones, *dimensions, **options)

    def conv_general_dilated(
        self,
        kernel: Op,
        window_strides: _Ints,
        padding: Padding,
        lhs_dilation: _Ints,
        rhs_dilation: _Ints,
        input_batch_dimension: int,
        input_feature_dimension: int,
        kernel_input_feature_dimension: int,
        kernel_output_feature_dimension: int,
        output_batch_dimension: int,
        output_feature_dimension: int,
        input_spatial_dimensions: _Ints,
        kernel_spatial_dimensions: _Ints,
        output_spatial_dimensions: _Ints,
        feature_group_count: int = 1,
        batch_group_count: int = 1,
        precision_config: Any = None,
    ) -> Op:
        axes = (
            [input_batch_dimension, input_feature_dimension, *input_spatial_dimensions],
            [kernel_output_feature_dimension, kernel_input_feature_dimension, *kernel_spatial_dimensions],
            [output_batch_dimension, output_feature_dimension, *output_spatial_dimensions],
        )
        dilations, groups = (lhs_dilation, rhs_dilation), (feature_group_count, batch_group_count)
        return self._new(
            windows.convolve(self.op, kernel.op, window_strides, padding, dilations, axes, *groups)
        )
