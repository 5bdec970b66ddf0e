"""The TPUs on the PCI bus."""

from collections.abc import Iterator

from torch_xla._internal.plugins import tpu


def rows() -> Iterator[tuple[str, str]]:
    if (count := tpu.chip_count()) == 0:
        yield "TPU", "none"
        return
    yield "TPU", f"{count} x {tpu.generation()}"
    try:
        library = tpu.TpuPlugin().library_path()
    except RuntimeError:
        yield "TPU plugin", "FAILED: it is not installed; install Lazuli's `tpu` extra"
    else:
        yield "TPU plugin", library
