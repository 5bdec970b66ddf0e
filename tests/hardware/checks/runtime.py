"""Starting, transfers, errors and memory."""

import concurrent.futures
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
import torch.utils.dlpack

import torch_xla
import torch_xla.core.xla_model as xm
from hardware.checks.comparing import each_device
from hardware.results import Result, Skip, Verdict
from torch_xla.debug import metrics
from torch_xla.utils import dlpack

DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.complex64),
)


@contextlib.contextmanager
def must_raise(kind: type[Exception]) -> Iterator[None]:
    with contextlib.suppress(kind):
        yield
        raise AssertionError(f"no {kind.__name__} was raised")


def start(site: str | None) -> Result:
    assert site is None or Path(torch_xla._XLAC.__file__).is_relative_to(site), (
        "an editable install of torch_xla hides the one that was just built; pass --installed to check that one"
    )
    for device in each_device():
        assert (torch.ones(2).to(device) + 1).tolist() == [2, 2]
    names = [torch_xla._XLAC.device_kind(index) for index in range(torch_xla.device_count())]
    return Result(summary=f"{len(names)} x {', '.join(sorted(set(names)))}, with PyTorch {torch.__version__}")


def doctor() -> Result:
    done = subprocess.run([sys.executable, "-m", "torch_xla.doctor"], stdout=subprocess.PIPE, text=True)
    return Result(Verdict.FAILED if done.returncode else Verdict.PASSED, details=done.stdout)


def transfers() -> None:
    """A device may choose a layout of its own for these shapes, and pad them."""
    shapes = [(), (0, 3), (5,), (300, 2), (2, 300), (7, 129, 3), (3, 1, 4, 130)]
    tensors = [torch.randint(0, 100, shape).to(dtype) for shape in shapes for dtype in DTYPES]
    for device in each_device():
        moved = [tensor.to(device) for tensor in tensors]
        computed = [tensor.reshape(tensor.shape or (1,)).movedim(0, -1).flip(0) for tensor in moved]
        passed_on = [tensor.to(torch_xla.devices()[0]) for tensor in moved]
        for tensor, *copies, result in zip(tensors, moved, passed_on, computed, strict=True):
            label = f"{tensor.dtype} of shape {list(tensor.shape)} on {device}"
            assert all(torch.equal(copy.cpu(), tensor) for copy in copies), label
            assert torch.equal(result.cpu(), tensor.reshape(tensor.shape or (1,)).movedim(0, -1).flip(0)), (
                label
            )


def errors() -> None:
    """After each, the device goes on, and other tensors keep their values."""
    for device in each_device():
        kept = torch.arange(4.0).to(device)
        with must_raise(IndexError):
            kept[torch.tensor([4]).to(device)].cpu()
        kept += 1
        with must_raise(torch.OutOfMemoryError):
            terabyte = kept[0].expand(2**19, 2**19).contiguous()
            torch_xla.sync(wait=True)
        del terabyte
        assert (kept * 2).tolist() == [2, 4, 6, 8]


def threads() -> None:
    """Each records, updates in place and reads, with indices that the program checks."""

    def count(device: torch.device) -> list[float]:
        totals, places = torch.zeros(3).to(device), torch.tensor([0, 2, 2]).to(device)
        for step in range(1, 21):
            totals.index_add_(0, places, torch.ones(3, device=device))
            assert totals.sum().item() == 3 * step
        return totals.tolist()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for device in each_device():
            assert list(pool.map(count, [device] * 3)) == [[20, 0, 40]] * 3


def buckets() -> None:
    """A cache that grows stays padded on the device, and is moved when it outgrows its bucket."""

    def attend(cache: torch.Tensor, token: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cache = torch.cat([cache, token], 1)
        return cache, ((cache * token).sum(2, keepdim=True).softmax(1) * cache).mean(1)

    on_cpu = torch.randn(2, 120, 8)
    on_xla = on_cpu.to("xla")
    metrics.clear_all()
    with mock.patch.dict(os.environ, LAZULI_BUCKETS="auto"):
        for token in torch.randn(20, 2, 1, 8):
            (on_cpu, expected), (on_xla, found) = attend(on_cpu, token), attend(on_xla, token.to("xla"))
            torch.testing.assert_close(found.cpu(), expected)
    assert torch.equal(on_xla.cpu(), on_cpu)
    assert metrics.counter_value("PaddedLaunch") and not metrics.counter_value("PaddingRefused")


def sharing_with_cuda() -> Result:
    """XLA leaves PyTorch's allocator the memory that it does not use, and tensors pass between the two."""
    if not torch.cuda.is_available():
        raise Skip("needs a CUDA build of PyTorch")
    free = torch.cuda.mem_get_info(0)[0]
    on_xla = torch.ones(free // 40, device="xla:0")
    torch_xla.sync(wait=True)
    taken = free - torch.cuda.mem_get_info(0)[0]
    on_cuda = torch.ones(free // 8, device="cuda:0")
    assert on_xla[-5:].sum().item() == on_cuda[-5:].sum().item() == 5
    doubled = torch.utils.dlpack.from_dlpack(
        dlpack.to_dlpack(dlpack.from_dlpack(torch.arange(64.0, device="cuda:0")) * 2)
    )
    assert doubled.is_cuda and doubled.tolist() == list(range(0, 128, 2))
    gibibytes = (size / 2**30 for size in (taken, xm.get_memory_info()["bytes_used"], on_cuda.nbytes))
    return Result(
        summary="XLA took {:.1f} GiB for {:.1f} of tensors, and PyTorch then {:.1f}".format(*gibibytes)
    )


def compile_with_cache() -> None:
    """For a process of its own. Prints how many programs came from the cache."""
    x = torch.arange(16.0).reshape(4, 4)
    assert torch.equal((x.to("xla") @ x.to("xla")).cpu(), x @ x)
    print(metrics.counter_value("PersistentCacheHit") or 0)


def persistent_cache() -> None:
    command = [sys.executable, "-c", f"import {__name__} as checks; checks.compile_with_cache()"]
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | {"XLA_PERSISTENT_CACHE_PATH": folder}
        hits = [int(subprocess.check_output(command, env=settings).split()[-1]) for _ in range(2)]
    assert hits == [0, 1], f"two processes found {hits} programs in the cache"
