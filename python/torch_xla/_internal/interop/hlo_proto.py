"""A serialized `xla.HloModuleProto` in the text and JSON forms of Protocol Buffers.

The table has the fields of XLA's hlo.proto and xla_data.proto that our lowerings give. Any other is left out.
"""

import array
import base64
import functools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

from torch_xla import _XLAC

# Each field is `number:name:type`. The type is by default int64, and a star repeats it.
_MESSAGES = {
    "Module": "1:name:string 2:entry_computation_name:string 3:computations:Computation* "
    "4:host_program_shape:ProgramShape 5:id 6:entry_computation_id 17:stack_frame_index:Stacks",
    "Computation": "1:name:string 2:instructions:Instruction* 4:program_shape:ProgramShape 5:id 6:root_id",
    "ProgramShape": "1:parameters:Shape* 2:result:Shape 3:parameter_names:string*",
    "Instruction": "1:name:string 2:opcode:string 3:shape:Shape 7:metadata:Metadata 8:literal:Literal "
    "9:parameter_number 13:tuple_index 14:dimensions:* 15:window:Window "
    "16:convolution_dimension_numbers:Convolution 17:slice_dimensions:Slice* 18:exponent_bits:int32 "
    "19:mantissa_bits:int32 20:dynamic_slice_sizes:* 21:padding_config:Padding 26:channel_id "
    "28:custom_call_target:string 30:dot_dimension_numbers:Dot 31:fft_type:int32 32:fft_length:* "
    "33:gather_dimension_numbers:Gather 34:gather_slice_sizes:* 35:id 36:operand_ids:* 38:called_computation_ids:* "
    "40:sharding:Sharding 43:backend_config:bytes 48:scatter_dimension_numbers:Scatter 49:replica_groups:Group* "
    "50:feature_group_count 51:precision_config:Precision 52:source_target_pairs:Pair* 58:batch_group_count "
    "59:triangular_solve_options:Solve 60:is_stable:bool 62:cholesky_options:Cholesky "
    "63:comparison_direction:string 65:custom_call_has_side_effect:bool 67:indices_are_sorted:bool "
    "68:frontend_attributes:Attributes 69:unique_indices:bool 70:rng_algorithm:int32 71:use_global_device_ids:bool "
    "72:comparison_type:string 77:custom_call_api_version:int32 81:k 85:largest:bool "
    "87:collective_device_list:Devices 89:is_composite:bool",
    "Shape": "2:element_type:element 3:dimensions:* 4:tuple_shapes:Shape* 5:layout:Layout 6:is_dynamic_dimension:bool*",
    "Layout": "1:minor_to_major:* 16:tail_padding_alignment_in_elements",
    "Literal": "1:shape:Shape 2:preds:bool* 3:u8s:bytes 4:s32s:int32* 5:s64s:* 6:u32s:int32* 7:u64s:uint64* "
    "8:f32s:f* 9:f64s:d* 11:f16s:bytes 12:c64s:f* 13:bf16s:bytes 15:s8s:bytes 16:u16s:bytes 17:s16s:bytes "
    "18:c128s:d* 19:f8e5m2s:bytes 20:f8e4m3fns:bytes",
    "Metadata": "1:op_type:string 2:op_name:string 3:source_file:string 4:source_line:int32 15:stack_frame_id:int32",
    "Stacks": "1:file_names:string* 2:function_names:string* 3:file_locations:Location* 4:stack_frames:Frame*",
    "Location": "1:file_name_id:int32 2:function_name_id:int32 3:line:int32 4:column:int32",
    "Frame": "1:file_location_id:int32 2:parent_frame_id:int32",
    "Sharding": "1:type:int32 3:tile_assignment_dimensions:* 4:tile_assignment_devices:* 5:tuple_shardings:Sharding* "
    "6:replicate_on_last_tile_dim:bool 9:iota_reshape_dims:* 10:iota_transpose_perm:int32*",
    "Window": "1:dimensions:WindowAxis*",
    "WindowAxis": "1:size 2:stride 3:padding_low 4:padding_high 5:window_dilation 6:base_dilation "
    "7:window_reversal:bool",
    "Convolution": "3:kernel_input_feature_dimension 4:kernel_output_feature_dimension 6:kernel_spatial_dimensions:* "
    "7:input_batch_dimension 8:input_feature_dimension 9:output_batch_dimension 10:output_feature_dimension "
    "11:input_spatial_dimensions:* 12:output_spatial_dimensions:*",
    "Slice": "1:start 2:limit 3:stride",
    "Padding": "1:dimensions:PaddingAxis*",
    "PaddingAxis": "1:edge_padding_low 2:edge_padding_high 3:interior_padding",
    "Dot": "1:lhs_contracting_dimensions:* 2:rhs_contracting_dimensions:* 3:lhs_batch_dimensions:* "
    "4:rhs_batch_dimensions:*",
    "Gather": "1:offset_dims:* 2:collapsed_slice_dims:* 3:start_index_map:* 4:index_vector_dim "
    "5:operand_batching_dims:* 6:start_indices_batching_dims:*",
    "Scatter": "1:update_window_dims:* 2:inserted_window_dims:* 3:scatter_dims_to_operand_dims:* 4:index_vector_dim "
    "5:input_batching_dims:* 6:scatter_indices_batching_dims:*",
    "Devices": "1:replica_groups:Group*",
    "Group": "1:replica_ids:*",
    "Pair": "1:source 2:target",
    "Precision": "1:operand_precision:int32* 2:algorithm:int32",
    "Solve": "1:left_side:bool 2:lower:bool 3:unit_diagonal:bool 4:transpose_a:int32",
    "Cholesky": "1:lower:bool",
    "Attributes": "1:map:Entry*",
    "Entry": "1:key:string 2:value:string",
}
_ELEMENTS = {
    **dict(enumerate(["PRED", "S8", "S16", "S32", "S64", "U8", "U16", "U32", "U64", "F16", "F32", "F64"], 1)),
    **{13: "TUPLE", 15: "C64", 16: "BF16", 17: "TOKEN", 18: "C128", 19: "F8E5M2", 20: "F8E4M3FN"},
    **{24: "F8E5M2FNUZ", 25: "F8E4M3FNUZ", 33: "F8E8M0FNU"},
}


def to_text(module: bytes) -> str:
    return "".join(_lines(module, "Module", ""))


def to_json(module: bytes) -> str:
    return json.dumps(_json_value(module, "Module"), separators=(",", ":"))


@functools.cache
def _table(kind: str) -> list[tuple[int, str, str, bool]]:
    fields = re.findall(r"(\d+):(\w+):?(\w*)(\*?)", _MESSAGES[kind])
    return [(int(number), name, type or "int64", bool(star)) for number, name, type, star in fields]


def _fields(serialized: bytes, kind: str) -> Iterator[tuple[str, str, bool, list[Any]]]:
    """The name, type and values of each that is present, and whether it repeats."""
    message = _XLAC.Message(serialized)
    for number, name, type, repeats in _table(kind):
        values: list[Any]
        if type in _MESSAGES or type in ("string", "bytes"):
            values = message.all_data(number)
        elif type in ("f", "d"):
            values = array.array(type, message.data(number)).tolist()
        else:
            values = [each % 2**64 if type == "uint64" else each for each in message.numbers(number)]
        if values:
            yield name, type, repeats, values


def _lines(serialized: bytes, kind: str, indent: str) -> Iterator[str]:
    for name, type, _, values in _fields(serialized, kind):
        for value in values:
            if type in _MESSAGES:
                yield f"{indent}{name} {{\n"
                yield from _lines(value, type, f"{indent}  ")
                yield f"{indent}}}\n"
            else:
                yield f"{indent}{name}: {_text_value(value, type)}\n"


def _text_value(value: Any, type: str) -> str:
    if isinstance(value, bytes):
        return '"' + re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%03o" % byte[0][0], value).decode() + '"'
    return str(_json_value(value, type)).lower() if type == "bool" else str(_element(value, type))


def _element(value: Any, type: str) -> Any:
    return _ELEMENTS.get(value, value) if type == "element" else value


def _json_value(value: Any, type: str) -> Any:
    if type in _MESSAGES:
        entries: dict[str, Any] = {}
        for name, inner, repeats, values in _fields(value, type):
            items = [_json_value(each, inner) for each in values]
            if inner == "Entry":
                entries[name] = {item["key"]: item.get("value", "") for item in items}
            else:
                entries[re.sub("_(.)", lambda letter: letter[1].upper(), name)] = (
                    items if repeats else items[-1]
                )
        return entries
    if isinstance(value, bytes):
        return (value if type == "string" else base64.b64encode(value)).decode(errors="replace")
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    return bool(value) if type == "bool" else str(value) if type.endswith("int64") else _element(value, type)
