"""Times two ranks on the xla device against PyTorch's own distributed training on Gloo, taking turns."""

import copy
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from workloads import gpt

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_backend
import torch_xla.distributed.xla_multiprocessing as xmp

ROUNDS = 8


def compare(name: str, with_gloo: Callable[[], object], with_xla: Callable[[], object], repeats: int) -> None:
    def seconds(work: Callable[[], object]) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        xm.wait_device_ops()
        dist.barrier()
        return (time.perf_counter() - start) / repeats

    times = [seconds(work) for work in (with_gloo, with_xla) * ROUNDS]
    gloo, xla = min(times[::2]), min(times[1::2])
    xm.master_print(
        f"{name}: {gloo * 1e3:.1f} ms with Gloo, {xla * 1e3:.1f} ms with xla, {xla / gloo:.2f}x", flush=True
    )


def compare_all_reduce() -> None:
    on_host = torch.zeros(16 << 20)
    on_device = on_host.to("xla")

    def with_xla() -> None:
        xm.all_reduce(xm.REDUCE_SUM, [on_device])
        torch_xla.sync()

    compare("all-reduce of 64 MB", lambda: dist.all_reduce(on_host), with_xla, repeats=5)


def compare_training() -> None:
    model, batch = gpt()
    on_device, device_batch = copy.deepcopy(model).to("xla"), [tensor.to("xla") for tensor in batch]
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    device_optimizer = torch.optim.AdamW(on_device.parameters(), lr=1e-4)

    def with_gloo() -> None:
        optimizer.zero_grad()
        wrapped(*batch).backward()
        optimizer.step()

    def with_xla() -> None:
        device_optimizer.zero_grad()
        on_device(*device_batch).backward()
        xm.optimizer_step(device_optimizer, barrier=True)

    compare("gpt step", with_gloo, with_xla, repeats=3)


def main(rank: int) -> None:
    dist.init_process_group("gloo", init_method="xla://")
    compare_all_reduce()
    compare_training()
    dist.destroy_process_group()


if __name__ == "__main__":
    xmp.spawn(main, nprocs=2)
