"""What each rank of an Accelerate job checks, however it was launched. It leaves a file if all is well."""

import copy
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, GradientState
from accelerate.test_utils.scripts import test_ops, test_script, test_sync
from accelerate.utils import broadcast, gather_object, set_seed
from torch.utils.data import DataLoader, TensorDataset

import torch_xla.debug.metrics as met
import torch_xla.runtime as xr

BATCH = 2


def new_accelerator(**options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    accelerator = Accelerator(**options)
    assert (accelerator.distributed_type, accelerator.device.type) == (DistributedType.XLA, "xla")
    set_seed(0)
    return accelerator


def network(dropout=0.0):
    return torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Dropout(dropout), torch.nn.Linear(8, 1)
    )


def regression(rows):
    return TensorDataset(torch.randn(rows, 4), torch.randn(rows, 1))


def accumulation_and_clipping_equal_one_large_batch(mixed_precision="no", tolerance=1e-5):
    accelerator = new_accelerator(gradient_accumulation_steps=2, mixed_precision=mixed_precision)
    whole = 2 * BATCH * accelerator.num_processes
    reference, data = network(), regression(3 * whole)
    model = copy.deepcopy(reference)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=1), DataLoader(data, BATCH)
    )
    norms = []
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            optimizer.zero_grad()

    optimizer, expected_norms = torch.optim.SGD(reference.parameters(), lr=1), []
    for x, y in DataLoader(data, whole):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(reference(x), y).backward()
        expected_norms.append(torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
        optimizer.step()
    assert min(expected_norms) > 0.1
    torch.testing.assert_close(
        (norms, model.state_dict()),
        (expected_norms, reference.state_dict()),
        check_device=False,
        atol=tolerance,
        rtol=tolerance,
    )
    return model(x.to(accelerator.device)).cpu()


def bf16_trains_in_16_bits():
    """By autocast, over float32 weights. The tolerance is a few of bfloat16's steps of 2 ** -8."""
    output = accumulation_and_clipping_equal_one_large_batch("bf16", tolerance=2**-6)
    assert output.dtype == torch.float32
    assert torch.equal(output, output.bfloat16().float())
    assert torch.tensor(1 + 2**-20).to("xla").item() == 1 + 2**-20


def objects_and_nested_tensors_travel():
    accelerator = new_accelerator()
    rank, last = accelerator.process_index, accelerator.num_processes - 1
    everyones = [{"text": "x" * each} for each in range(last + 1)]
    assert gather_object([everyones[rank]]) == accelerator.gather_for_metrics([everyones[rank]]) == everyones
    own = torch.tensor([rank], device=accelerator.device)
    received = broadcast({"nested": [own]}, from_process=last)
    assert received["nested"][0] is own and own.tolist() == [last]


def metrics_see_each_row_of_a_ragged_set_once():
    accelerator = new_accelerator()
    rows = 2 * BATCH * accelerator.num_processes + 1
    loader = accelerator.prepare(DataLoader(range(rows), BATCH))
    assert torch.cat([accelerator.gather_for_metrics(batch) for batch in loader]).tolist() == list(
        range(rows)
    )


def a_loaded_state_repeats_the_run():
    accelerator = new_accelerator()
    model = network(dropout=0.5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    loader = DataLoader(regression(2 * BATCH * accelerator.num_processes), BATCH)
    model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
    set_seed(1, device_specific=True)

    def epoch():
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
            optimizer.step()
            schedule.step()
        return {name: value.cpu() for name, value in model.state_dict().items()}

    saved = epoch()
    accelerator.save_state("state")
    accelerator.wait_for_everyone()
    uninterrupted = epoch()
    accelerator.load_state("state")
    torch.testing.assert_close(model.state_dict(), saved, check_device=False, atol=0, rtol=0)
    torch.testing.assert_close(epoch(), uninterrupted)


def packaged_sync_checks():
    """On XLA, Accelerate's optimizer averages the gradients in every step, also in those that only accumulate.

    Its script's last check expects them to differ between processes there, which right sums cannot give. From five
    processes on, its 80 rows make one step, which does not accumulate.
    """
    if xr.world_size() not in (2, 3, 4):
        return test_sync.main()
    with pytest.raises(AssertionError, match="Gradients in sync when they should not be at iteration 0"):
        test_sync.main()


def packaged_script_checks():
    """All of the script, but for what Accelerate itself rules out here."""
    training_check = test_script.training_check

    def seedable_training_check(use_seedable_sampler):
        """On XLA, Accelerate replaces a loader's generator, so no other sampler repeats the baseline's order."""
        if use_seedable_sampler:
            training_check(use_seedable_sampler)

    changes = {"training_check": seedable_training_check}
    if xr.device_type() == "TPU":
        changes["is_fp16_available"] = lambda: False  # It refuses fp16 there.
    if xr.world_size() > 2:  # This check deals out two rows, and expects every process to get one.
        changes["test_split_between_processes_tensor"] = mock.Mock()
    with mock.patch.multiple(test_script, **changes):
        test_script.main()


def main():
    for script in os.environ["PACKAGED_SCRIPTS"].split():
        new_accelerator()
        {"ops": test_ops.main, "sync": packaged_sync_checks, "script": packaged_script_checks}[script]()
    met.clear_all()
    accumulation_and_clipping_equal_one_large_batch()
    metrics_see_each_row_of_a_ragged_set_once()
    objects_and_nested_tensors_travel()
    a_loaded_state_repeats_the_run()
    bf16_trains_in_16_bits()
    assert met.executed_fallback_ops() == []
    state = AcceleratorState()
    Path(f"passed-{state.local_process_index}-of-{state.num_processes}-on-{xr.device_type()}").touch()


if __name__ == "__main__":
    main()
