"""A job that the tests of launching start as a script: `job.py SCENARIO FOLDER [START_METHOD]`."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr


def succeed(rank, folder):
    total = xm.all_reduce("sum", torch.tensor(rank + 1).to(torch_xla.device()))
    places = xm.mesh_reduce("places", (xr.host_index(), xr.local_ordinal()), list)
    (folder / f"result-{rank}").write_text(f"{total.item()} {places} {torch_xla.devices()}")


def drop_the_last_result(rank, folder):
    total = xm.all_reduce("sum", torch.ones(1).to("xla"))
    if rank == 1:
        (folder / "result").write_text(str(total.item()))


def loop_for_ever(rank, folder):
    """Never reads, so a lost peer has to show at the end of a step."""
    x = torch.ones(1).to("xla")
    while True:
        xm.all_reduce("max", [x])
        torch_xla.sync()
        (folder / f"looping-{rank}").touch()


def on_rank_1(misfortune):
    def scenario(rank, folder):
        if rank == 1:
            misfortune()
        else:
            xm.rendezvous("in vain")

    return scenario


raise_an_error = on_rank_1(lambda: {}["the missing key"])
exit_with_3 = on_rank_1(lambda: os._exit(3))
return_early = on_rank_1(lambda: None)
get_killed = on_rank_1(lambda: os.kill(os.getpid(), signal.SIGKILL))
never_arrive = on_rank_1(lambda: time.sleep(1000))


def main(rank, scenario, folder):
    (folder / f"rank-{rank}").write_text(f"{os.getpid()} {xr.world_size()}")
    globals()[scenario](rank, folder)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
    torch.ones(1 << 20).sum()  # Starts OpenMP, which a forked rank must survive.
    torch_xla.launch(main, (sys.argv[1], Path(sys.argv[2])), *sys.argv[3:])
