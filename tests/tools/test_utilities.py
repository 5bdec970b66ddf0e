"""The small helpers of `utils`, `debug`, `test` and `experimental`."""

import collections
import copy
import os
import threading
from unittest import mock

import pytest
import torch
from support import assert_same_as_cpu, to_cpu
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.utils.utils as xu
from torch_xla.debug import graph_saver, model_comparator
from torch_xla.debug import metrics_compare_utils as compare
from torch_xla.distributed.data_parallel import DataParallel
from torch_xla.experimental import callback, deprecation, quantized
from torch_xla.experimental.pytreeify import pytreeify
from torch_xla.experimental.xla_quantized_matmul import XlaQuantizedLinear
from torch_xla.test import test_utils
from torch_xla.utils.checkpoint_tagger import CheckpointTagger
from torch_xla.utils.closures import AsyncClosureHandler
from torch_xla.utils.keyd_queue import KeydQueue, Queue


@pytest.mark.parametrize("block_size", [-1, 4])
@pytest.mark.parametrize("is_symmetric", [True, False])
def test_a_quantized_layer_is_the_linear_layer_of_its_real_weights(block_size, is_symmetric):
    weight, x = torch.randint(-128, 128, (3, 8), dtype=torch.int8), torch.randn(2, 5, 8)
    blocks = 1 if block_size < 0 else 2
    scales, zeros = torch.rand(blocks, 3) / 64, torch.randn(blocks, 3) * (not is_symmetric)
    real = (weight.T.view(blocks, -1, 3) * scales[:, None] - zeros[:, None]).flatten(0, 1)
    stored = (weight, scales[0], zeros[0]) if block_size < 0 else (weight.T.view(2, 4, 3), scales, zeros)
    layer = XlaQuantizedLinear(8, 3, is_symmetric, block_size).to("xla")
    layer.load_quantized_weight(*stored[: 2 if is_symmetric else 3])
    torch.testing.assert_close(layer(x.to("xla")).cpu(), x @ real)
    assert met.executed_fallback_ops() == []


def test_quantized_activations_are_near_the_real_ones():
    weight, x = torch.randint(-128, 128, (3, 64), dtype=torch.int8), torch.randn(5, 64)
    layer = XlaQuantizedLinear(64, 3, is_symmetric=True, quantize_activation=True)
    layer.load_quantized_weight(weight, torch.full((3,), 0.01))
    error = layer.to("xla")(x.to("xla")).cpu() - x @ weight.T.float() * 0.01
    assert 0 < error.abs().max() < 0.2


def test_quantizing_and_dequantizing_are_lowered():
    def there_and_back(x, scales, zeros):
        whole = quantized.xla_quantize_per_tensor(x, 0.1, 3, -128, 127, torch.int8)
        by_row = quantized.xla_quantize_per_channel(x, scales, zeros, 0, 0, 255, torch.uint8)
        return whole, by_row, quantized.xla_dequantize_per_tensor(whole, 0.1, 3, -128, 127, torch.int8)

    assert_same_as_cpu(
        there_and_back, torch.randn(2, 9) * 9, torch.tensor([0.1, 0.3]), torch.tensor([0, 128])
    )


def test_a_callback_comes_when_the_tensor_is_ready():
    x, seen = torch.ones(3).to("xla") * 2, Queue()
    callback.on_ready_callback(x, lambda tensor: seen.put(tensor.tolist()))
    assert seen.get() == [2, 2, 2] and callback.on_ready_event(x + 1).wait(30)


def test_threads_train_replicas_to_the_weights_of_the_whole_batch():
    expected, data = nn.Linear(3, 1), torch.randn(2, 2, 4, 3)
    parallel = DataParallel(copy.deepcopy(expected))

    def epoch(model, batches, device, context):
        optimizer = context.getattr_or("optimizer", lambda: torch.optim.SGD(model.parameters(), lr=0.1))
        for x in batches:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            xm.optimizer_step(optimizer)
        return str(device)

    assert parallel(epoch, list(data.flatten(0, 1))) == ["xla:0", "xla:1"]
    DataParallel(expected, [])(epoch, data)
    for model in parallel.models:
        torch.testing.assert_close(to_cpu(model.state_dict()), expected.state_dict())


def test_a_report_reads_back_and_a_regression_is_named():
    (torch.ones(2).to("xla") + 1).cpu()
    torch_xla.sync()
    before = met.metrics_report()
    numbers = compare.parse_metrics_report(before)
    assert (numbers["ExecuteTime__TotalSamples"], numbers["MarkStep__Value"]) == (1, 1)
    history = compare.get_data_points_from_metrics_reports([before, before])
    assert compare.compare_metrics(history, before) == ""
    torch_xla.sync()
    assert "MarkStep__Value" in compare.compare_metrics(history, met.metrics_report())


def test_two_runs_are_compared_where_they_part(tmp_path):
    for run, last in (("a", 3.0), ("b", 4.0)):
        model_comparator.configure(tmp_path / run)
        model_comparator.save("../same", torch.ones(2).to("xla"), step=1)
        model_comparator.save("other", torch.tensor([1, last]).to("xla"), step=1)
    model_comparator.configure(None)
    report = model_comparator.compare(tmp_path / "a", tmp_path / "b")
    assert "[1]: 3.0 vs. 4.0" in report and "same" not in report
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_a_graph_is_saved_and_not_run(tmp_path):
    path = graph_saver.save_tensors_graph(tmp_path, "a/b", [torch.ones(2).to("xla").sin()])
    assert path.parent == tmp_path and "aten::sin" in path.read_text() and not met.metric_data("ExecuteTime")


def test_a_checkpoint_is_removed_with_its_last_tag():
    removed = []
    tagger = CheckpointTagger(removed.append)
    for tag, path in [("best", "1"), ("last", "1"), ("last", "2"), ("best", "2")]:
        tagger.tag(tag, path)
    assert removed == ["1"]
    assert CheckpointTagger.load_from_json(tagger.save_to_json()).tags == {"best": "2", "last": "2"}


def test_closures_run_in_order_on_another_thread():
    handler, seen = AsyncClosureHandler(2), KeydQueue()
    handler.run_all(lambda i=i: seen.put(i, threading.get_ident()) for i in range(5))
    assert threading.get_ident() not in [seen.get(i) for i in reversed(range(5))]
    seen.close()
    assert seen.get(0) is None


def test_nested_data_is_walked_and_rewritten():
    pair = collections.namedtuple("Pair", "first second")
    data, seen = {"a": [1, pair(2, "x")]}, []
    xu.for_each_instance(data, lambda x: isinstance(x, int), seen.append)
    rewritten = xu.for_each_instance_rewrite(data, lambda x: isinstance(x, int), str)
    assert (
        sorted(seen) == [1, 2]
        and rewritten == {"a": ["1", pair("2", "x")]}
        and rewritten["a"][1].first == "2"
    )
    assert (xu.shape([[1, 2]] * 3), xu.flatten_nested_tuple((1, (2, [3])))) == ([3, 2], (1, 2, 3))


def test_generators_and_settings(monkeypatch):
    batches = xu.SampleGenerator("batch", 2)
    assert list(batches) == list(batches) == ["batch"] * 2
    assert [y.shape for _, y in xu.FnDataGenerator(torch.sin, 4, torch.ones, [3])] == [(4, 3)]
    monkeypatch.setenv("MY_FLAG", "0")
    assert (xu.getenv_as("MY_FLAG", bool), xu.getenv_as("NO_FLAG", int, 7), xu.check_env_flag("MY_FLAG")) == (
        False,
        7,
        False,
    )
    assert xu.parallel_work(2, pow, [2, 3], [3, 2]) == [8, 9] and len(set(xu.get_free_tcp_ports(3))) == 3


def test_progress_is_printed_and_summarized(capsys):
    writer = mock.Mock()
    test_utils.print_training_update("xla:0", 7, torch.tensor(0.5).to("xla"), 10, 20, summary_writer=writer)
    assert "Step=7 Loss=0.50000 Rate=10.00" in capsys.readouterr().out
    writer.add_scalar.assert_any_call("examples/sec", 10, 7)


def test_an_autograd_function_takes_nested_tensors():
    @pytreeify
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, factors):
            ctx.save_for_backward(factors["x"], factors["y"])
            return [factors["x"] * factors["y"]]

        @staticmethod
        def backward(ctx, grads):
            x, y = ctx.saved_tensors
            return {"x": grads[0] * y, "y": grads[0] * x}

    x, y = (torch.tensor(value, device="xla", requires_grad=True) for value in (2.0, 3.0))
    Product.apply({"x": x, "y": y})[0].backward()
    assert (x.grad.item(), y.grad.item()) == (3, 2)


def test_a_deprecated_name_still_works_and_says_what_to_use(caplog, recwarn):
    assert deprecation.deprecated(xu, xu.as_list, "listed")(1) == [1]
    assert "as_list" in caplog.text + "".join(str(warning.message) for warning in recwarn)
