"""The `XSpace` message of OpenXLA's xplane.proto, which TensorBoard's profiler reads."""

import struct
from collections.abc import Sequence

from torch_xla._internal.profiling.timeline import Span, Track

_Ids = dict[str, int]


def encode(tracks: Sequence[Track], origin: int, host: str) -> bytes:
    names: _Ids = {}
    keys: _Ids = {}
    plane = [_field(2, "/host:CPU")]
    for row, track in enumerate(tracks, 1):
        events = b"".join(_field(4, _event(span, origin, names, keys)) for span in track.spans)
        plane.append(_field(3, _field(1, row) + _field(2, track.title) + _field(3, origin) + events))
    for number, table in ((4, names), (5, keys)):
        for text, index in table.items():
            plane.append(_field(number, _field(1, index) + _field(2, _field(1, index) + _field(2, text))))
    return _field(1, b"".join(plane)) + _field(4, host)


def _event(span: Span, origin: int, names: _Ids, keys: _Ids) -> bytes:
    details = dict(span.details or {})
    if "step_num" in details:
        details["_r"] = 1  # Marks the root of a step.
    picoseconds = _field(2, (span.start - origin) * 1000) + _field(3, span.length * 1000)
    stats = (_field(4, _field(1, _id_of(key, keys)) + _stat_value(value)) for key, value in details.items())
    return _field(1, _id_of(span.name, names)) + picoseconds + b"".join(stats)


def _id_of(text: str, table: _Ids) -> int:
    return table.setdefault(text, len(table) + 1)


def _stat_value(value: int | float | str) -> bytes:
    return _field(2 if isinstance(value, float) else 4 if isinstance(value, int) else 5, value)


def _field(number: int, value: int | float | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value % 2**64)
    if isinstance(value, float):
        return _varint(number << 3 | 1) + struct.pack("<d", value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)
