"""Reads a text file in whichever of the usual encodings it was saved."""

from pathlib import Path

import charset_normalizer

# Far more than a minute of training can use.
MAX_BYTES = 16 << 20

# Among all the code pages that there are, short texts are often taken for the wrong one.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


class UnusableText(Exception):
    """Its message is for the user."""


def read_text(path: Path) -> str:
    """Returns the first `MAX_BYTES` of the file, without NULs and with every line ending as a plain newline.

    Raises:
        UnusableText: If the file cannot be read, is empty, or holds no text.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise UnusableText(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) == MAX_BYTES and (end := data.rfind(b"\n") + 1):
        data = data[:end] + bytes(-end % 4)  # The limit may have cut a character in two.
    decoded = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if decoded is None:
        raise UnusableText(f"{path} is not a text file in UTF-8, UTF-16, UTF-32 or Windows-1252.")
    text = str(decoded).replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise UnusableText(f"{path} is empty.")
    return text
