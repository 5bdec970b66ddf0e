"""Prints, as JSON, what work on the CPU sees: without `import torch_xla`, with it, and once the device is in use."""

import copy
import inspect
import io
import json
import multiprocessing
import pickle
import pkgutil
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch._subclasses import FakeTensorMode


def parameter():
    made = torch.nn.Parameter(torch.ones(2))
    made.grad = torch.ones(2)
    return made


def seeds():
    torch.manual_seed(-3)
    with torch.random.fork_rng():
        inside = torch.rand(2).tolist()
    return inside, torch.rand(2).tolist()


def fork_of_a_cuda_device():
    """By its name, on a host whose GPU is hidden or absent."""
    with (
        mock.patch("torch.cuda.get_rng_state") as get,
        mock.patch("torch.cuda.set_rng_state") as put,
        torch.random.fork_rng(["cuda:0"]),
    ):
        pass
    return get.call_count, put.call_count


def fork_of_all_cuda_devices():
    with (
        mock.patch("torch.cuda.device_count", return_value=2),
        mock.patch("torch.cuda.get_rng_state") as get,
        mock.patch("torch.cuda.set_rng_state"),
        torch.random.fork_rng(),
    ):
        return get.call_count


def refusal_of_a_capturable_optimizer():
    torch.optim.Adam([parameter()], capturable=True, foreach=True).step()


def scripted_optimizer():
    from torch.distributed.optim.functional_adam import _FunctionalAdam

    weight = torch.ones(2)
    torch.jit.script(_FunctionalAdam)([weight]).step([torch.ones(2)])
    return weight.tolist()


def compiled_optimizer():
    graphs = []
    optimizer = torch.optim.Adam([parameter()])
    torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph.code) or graph)()
    return graphs, sorted(torch._dynamo.utils.counters["graph_break"].values())


def compiled_training_step():
    """With Dynamo's rules for these functions, which it looks up by identity."""
    layer, graphs = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.SyncBatchNorm(2)), []

    def step(x):
        with torch.autocast("cpu"):
            y = torch.utils.checkpoint.checkpoint(layer[0], x, use_reentrant=False)
        y = torch.utils.checkpoint.checkpoint(torch.sin, y.float(), use_reentrant=True)
        return layer[1](y), torch.nn.utils.clip_grad_norm_([weight], 1.0)

    weight = parameter()
    torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(
        torch.ones(3, 2)
    )
    return [str(node.target) for node in graphs[0].graph.nodes if node.op == "call_method"]


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return x @ x


def scripted_and_traced():
    layer = torch.nn.Sequential(torch.nn.SyncBatchNorm(2)).eval()
    forms = [torch.fx.symbolic_trace(layer)]
    if hasattr(torch.jit, "script"):  # Until PyTorch 2.16.
        forms += [torch.jit.trace(layer, torch.ones(3, 2)), torch.jit.script(under_autocast)]
    return [each(torch.ones(2, 2)).tolist() for each in forms]


def inspected_and_pickled():
    functions = [
        torch.random.fork_rng,
        pkgutil.resolve_name("torch.optim.optimizer:_get_capturable_supported_devices"),
        pkgutil.resolve_name("torch.optim.adam:adam"),
        torch.nn.SyncBatchNorm.forward,
        torch.Tensor.__deepcopy__,
        torch.autocast.__enter__,
        torch.distributed.batch_isend_irecv,
    ]
    assert pickle.loads(pickle.dumps(functions)) == functions
    return [[each.__qualname__, str(inspect.signature(each)), inspect.getsource(each)] for each in functions]


def frames_around_a_checkpoint():
    """Warnings name their caller's line by counting these."""
    depths = []

    def block(x):
        depths.append(len(traceback.extract_stack()))
        return x.sin()

    for use_reentrant in (False, True):
        torch.utils.checkpoint.checkpoint(block, parameter(), use_reentrant=use_reentrant).sum().backward()
    return [depth - len(traceback.extract_stack()) for depth in depths]


def saved_and_copied():
    file = io.BytesIO()
    torch.save({"weight": torch.arange(3), "storage": torch.UntypedStorage([1, 2], device="cpu")}, file)
    loaded = copy.deepcopy(torch.load(io.BytesIO(file.getvalue())))
    return file.tell(), loaded["weight"].tolist(), loaded["storage"].tolist()


def storage_on_no_device():
    torch.UntypedStorage(1, device="nowhere")


def fake_devices():
    with FakeTensorMode():
        return [str(torch.empty(1, device=device).device) for device in ("cpu", "meta")]


def profile():
    with torch.profiler.profile() as profiler:
        torch.ones(2).sin()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    return sorted(event["name"] for event in events)


def observe(stage):
    if stage != "without":
        from torch_xla._internal.base.milestones import Milestone
    if stage == "in use":
        torch.ones(1, device="xla")
        for milestone in Milestone:
            milestone.reach()
    seen = {}
    for part in PARTS:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                result = part()
            except Exception as error:
                result = repr(error)
        seen[part.__name__] = [result, [f"{each.filename}: {each.message}" for each in caught]]
    assert stage != "imported" or not torch.xla.is_initialized()
    return seen


PARTS = (
    seeds,
    fork_of_a_cuda_device,
    fork_of_all_cuda_devices,
    refusal_of_a_capturable_optimizer,
    scripted_optimizer,
    compiled_optimizer,
    compiled_training_step,
    scripted_and_traced,
    inspected_and_pickled,
    frames_around_a_checkpoint,
    saved_and_copied,
    storage_on_no_device,
    fake_devices,
    profile,
)

if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps([pool.apply(observe, [stage]) for stage in ("without", "imported", "in use")]))
