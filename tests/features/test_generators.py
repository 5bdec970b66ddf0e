"""Seeding, generators and the `torch.xla` module."""

import copy
import pickle
import threading

import pytest
import torch
from support import run_python

import torch_xla


def draw(device="xla", **options):
    return torch.rand(4, device=device, **options).tolist()


def test_manual_seed_reaches_every_device():
    torch.manual_seed(5)
    first = draw("xla:0"), draw("xla:1")
    torch.manual_seed(5)
    assert (draw("xla:0"), draw("xla:1")) == first
    assert torch.xla.initial_seed() == 5


def test_unpredictable_seeds_reach_the_device():
    assert torch.seed() == torch.xla.initial_seed() != 0
    before = torch.xla.initial_seed()
    torch.xla.seed_all()
    assert torch.xla.initial_seed() != before
    assert draw("xla:0") == draw("xla:1")


@pytest.mark.parametrize("options", [{}, {"device_type": "xla"}, {"devices": [0]}, {"devices": ["xla:0"]}])
def test_fork_rng_restores_the_device_and_the_cpu(device, options):
    with torch.random.fork_rng(**options):
        inside = draw(), draw("cpu")
    assert (draw(), draw("cpu")) == inside


def test_fork_rng_can_leave_the_device_out():
    with torch.random.fork_rng(devices=[]):
        inside = draw()
    assert draw() != inside


def test_states_round_trip():
    states = torch.xla.get_rng_state_all()
    first = draw("xla:0"), draw("xla:1")
    torch.xla.set_rng_state_all(states)
    assert (draw("xla:0"), draw("xla:1")) == first


@pytest.mark.parametrize(
    "duplicate",
    [torch.Generator.clone_state, copy.deepcopy, lambda source: pickle.loads(pickle.dumps(source))],
)
def test_a_copy_of_a_generator_goes_on_from_the_same_point(device, duplicate):
    generator = torch.Generator(device).manual_seed(3)
    draw(generator=generator)
    twin = duplicate(generator)
    assert (twin.device, twin.initial_seed()) == (device, 3)
    assert draw(generator=twin) == draw(generator=generator)


def test_a_wrong_generator_or_state_is_refused():
    with pytest.raises(RuntimeError, match="Expected a 'xla' device type for generator"):
        draw(generator=torch.Generator())
    with pytest.raises(RuntimeError, match="xla and cpu"):
        draw("cpu", generator=torch.Generator("xla"))
    with pytest.raises(RuntimeError, match="has 16 bytes"):
        torch.xla.set_rng_state(torch.get_rng_state())


def test_seeding_and_forking_start_no_runtime():
    run_python("""
        import torch, torch_xla
        torch.manual_seed(1)
        with torch.random.fork_rng():
            torch.Generator("xla").manual_seed(2)
        assert torch.xla.is_available() and not torch.xla.is_initialized()
    """)


def test_the_device_module_is_found_as_any_other(device):
    module = torch.get_device_module(device)
    assert module is torch.xla
    assert (module.device_count(), module.current_device(), module.get_device_name()) == (2, 0, "cpu")


def test_a_device_block_holds_for_its_own_thread():
    elsewhere = []
    with torch.xla.device(1):
        assert torch.ones(1, device="xla").device.index == 1
        thread = threading.Thread(target=lambda: elsewhere.append(torch.xla.current_device()))
        thread.start()
        thread.join()
    assert elsewhere == [0] == [torch.xla.current_device()]
    with pytest.raises(IndexError), torch.xla.device(2):
        pass


def test_memory_follows_the_computed_tensors(device):
    torch_xla.sync(wait=True)
    x = torch.ones(1000, device=device)
    before = torch.xla.memory_allocated()
    torch.xla.synchronize()
    assert torch.xla.max_memory_allocated() >= torch.xla.memory_allocated() == before + x.nbytes
