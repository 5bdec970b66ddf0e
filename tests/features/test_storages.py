"""A storage's address is not real memory, so all that would use it must work in another way or raise."""

import copy

import numpy as np
import pytest
import torch

import torch_xla


def byteswapped(storage):
    storage.byteswap(torch.int16)
    return storage


def assigned(storage):
    storage[1] = 9
    storage[4:6] = 7
    return storage


OPERATIONS = {
    "clone": lambda storage: storage.clone(),
    "deepcopy": copy.deepcopy,
    "cpu": lambda storage: storage.cpu(),
    "fill_": lambda storage: storage.fill_(3),
    "copy_": lambda storage: storage.copy_(torch.UntypedStorage(range(8))),
    "resize_": lambda storage: storage.resize_(5),
    "new": lambda storage: storage.new(),
    "construct": lambda storage: torch.UntypedStorage([1, 2], device=storage.device),
    "share_memory_": lambda storage: storage.share_memory_(),
    "byteswap": byteswapped,
    "setitem": assigned,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_storage_methods_give_the_cpu_s_bytes(device, name):
    x = torch.tensor([0x01020304, -5], dtype=torch.int32)
    actual, expected = (OPERATIONS[name](tensor.untyped_storage()) for tensor in (x.to(device), x))
    assert actual.device.type == ("cpu" if name == "cpu" else "xla")
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "use",
    [
        torch.Tensor.numpy,
        np.asarray,
        np.from_dlpack,
        torch.utils.dlpack.to_dlpack,
        torch.Tensor.pin_memory,
        lambda x: x.apply_(abs),
        lambda x: torch.ones(2).set_(x.untyped_storage()),
        lambda x: x.set_(torch.ones(2).untyped_storage()),
        lambda x: x.untyped_storage()[1:],
        lambda x: x.untyped_storage()._share_fd_cpu_(),
        lambda x: x.untyped_storage().resize_(-1),
    ],
)
def test_what_needs_an_address_raises_and_loses_nothing(device, use):
    x = torch.ones(2, device=device)
    with pytest.raises((RuntimeError, TypeError, BufferError)):
        use(x)
    assert x.tolist() == [1, 1]


def test_storages_have_distinct_addresses_and_views_lie_within_them(device):
    x, y = torch.ones(2, 2, device=device), torch.ones(2, 2, device=device)
    assert 0 != x.data_ptr() == x[1].data_ptr() - 8
    assert abs(x.data_ptr() - y.data_ptr()) >= x.nbytes


def test_resizing_a_storage_to_nothing_frees_its_memory(device):
    x = torch.ones(1000).to(device)
    torch_xla.sync(wait=True)
    before = torch.xla.memory_allocated()
    x.untyped_storage().resize_(0)
    assert torch.xla.memory_allocated() <= before - 4000
    for use in torch.Tensor.cpu, torch.neg, torch.Tensor.zero_:
        with pytest.raises(RuntimeError, match="needs a storage of 4000 bytes"):
            use(x)
    x.untyped_storage().resize_(4000)
    assert x.fill_(2).sum().item() == 2000


def test_copies_for_other_libraries_are_the_host_s_own(device):
    x = torch.ones(2, device=device)
    x.numpy(force=True)[0] = 5
    assert x.tolist() == [1, 1]
