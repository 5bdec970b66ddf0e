"""Reads a text file in whichever of the usual encodings it was saved."""

import codecs
import contextlib
from pathlib import Path

# Far more than a minute of training can use.
MAX_BYTES = 16 << 20

# UTF-32's marks come first, because the little-endian one starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


class UnusableText(Exception):
    """Its message is for the user."""


def read_text(path: Path) -> str:
    """Returns the first `MAX_BYTES` of the file, with every line ending as a plain newline."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise UnusableText(f"Cannot read {path}: {error.strerror}.") from None
    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise UnusableText(f"{path} is not a text file.")
    if not text.strip():
        raise UnusableText(f"{path} is empty.")
    return text


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    # UTF-16 without a mark shows in the zero bytes of its spaces and Latin letters, which all fall on one side.
    even_zeros, odd_zeros = data[::2].count(0), data[1::2].count(0)
    if max(even_zeros, odd_zeros) > 8 * min(even_zeros, odd_zeros):
        return data.decode("utf-16-be" if even_zeros > odd_zeros else "utf-16-le", errors="replace")
    with contextlib.suppress(UnicodeDecodeError):
        # The limit may have cut the last character in two.
        return codecs.getincrementaldecoder("utf-8")().decode(data, final=len(data) < MAX_BYTES)
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode("cp1252")
    return data.decode("latin-1")
