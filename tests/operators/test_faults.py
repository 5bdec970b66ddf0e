"""Mistakes that only the data shows, allocations that cannot fit, and layouts that the device lacks."""

import pytest
import torch
import torch.nn.functional as F
from support import to_device

import torch_xla
import torch_xla.debug.metrics as met

# The operator to be named, and a use of it in which x is [3, 4] and `at` holds 0, a bad number and 1.
FAULTS = [
    ("embedding", lambda x, at: F.embedding(at, x)),
    ("embedding_bag", lambda x, at: F.embedding_bag(at[None], x)),
    ("gather", lambda x, at: x.gather(1, at[:, None])),
    ("scatter", lambda x, at: x.scatter(1, at[:, None], 1.0)),
    ("scatter_add", lambda x, at: x.scatter_add(1, at[:, None], x)),
    ("scatter_reduce", lambda x, at: x.scatter_reduce(1, at[:, None], x, "amax")),
    ("index", lambda x, at: x[at]),
    ("index_put", lambda x, at: x.index_put([at], x)),
    ("index_select", lambda x, at: x.index_select(0, at)),
    ("index_add", lambda x, at: x[:, 0].index_add(0, at, x[:, 1])),
    ("index_copy", lambda x, at: x.index_copy(0, at, x)),
    ("index_fill", lambda x, at: x.index_fill(0, at, 1)),
    ("take", lambda x, at: x.take(at)),
    ("put", lambda x, at: x.put(at, x[:, 0])),
    ("nll_loss", lambda x, at: F.cross_entropy(x, at)),
    ("nll_loss2d", lambda x, at: F.nll_loss(x[..., None, None], at[:, None, None])),
    ("max_unpool2d", lambda x, at: F.max_unpool2d(x[:1, None, :3], at[None, None], 1)),
    ("scatter", lambda x, at: F.one_hot(at, 4)),
    ("binary_cross_entropy", lambda x, at: F.binary_cross_entropy(at.float(), x[:, 0].sigmoid())),
    ("bernoulli", lambda x, at: at.float().bernoulli()),
    ("floor_divide", lambda x, at: 1 // at),
    ("div", lambda x, at: at.div(0, rounding_mode="trunc")),
    ("remainder", lambda x, at: at % at),
    ("fmod", lambda x, at: at.fmod(0)),
    ("masked_scatter", lambda x, at: at.masked_scatter(at != 0, at[:1])),
    ("multinomial", lambda x, at: (-at.abs().float()).multinomial(1)),
]


def assert_device_is_usable(device):
    assert (torch.arange(3, device=device) * 2).tolist() == [0, 2, 4]


@pytest.mark.parametrize("bad", [13, -13, 2**32])
@pytest.mark.parametrize(("name", "use"), FAULTS, ids=[name for name, _ in FAULTS])
def test_a_fault_raises_the_cpus_exception_by_the_next_read(name, use, bad, device):
    arguments = torch.randn(3, 4), torch.tensor([0, bad, 1])
    with pytest.raises((RuntimeError, IndexError)) as on_cpu:
        use(*arguments)
    with pytest.raises(on_cpu.type, match=name):
        use(*to_device(arguments)).cpu()
    assert met.executed_fallback_ops() == []
    assert_device_is_usable(device)


def test_a_fault_is_raised_once_and_spares_the_steps_other_results(device):
    x = torch.arange(3, device=device)
    good, bad = x + 1, x[x + 1]
    torch_xla.sync()
    with pytest.raises(IndexError, match="index"):
        good.cpu()
    assert good.tolist() == [1, 2, 3]
    assert bad.shape == (3,)


def test_a_waiting_sync_raises_the_fault(device):
    loss = F.cross_entropy(torch.ones(1, 5, device=device), torch.tensor([-1], device=device))
    with pytest.raises(IndexError, match="nll_loss"):
        torch_xla.sync(wait=True)
    assert loss.is_xla


def test_an_ignored_target_is_no_fault(device):
    scores, targets = torch.randn(2, 5), torch.tensor([-100, 4])
    torch.testing.assert_close(
        F.cross_entropy(*to_device((scores, targets))).cpu(), F.cross_entropy(scores, targets)
    )


@pytest.mark.parametrize(
    "allocate",
    [
        lambda x: x.new_ones(2**40),
        lambda x: x.expand(2**38, 3).contiguous(),
        lambda x: torch.randn(2**20, 2**20, device=x.device).sort()[0][0],
    ],
)
def test_an_allocation_that_cannot_fit_raises_out_of_memory(allocate, device):
    x = torch.arange(3.0).to(device)
    with pytest.raises(torch.OutOfMemoryError):
        kept = allocate(x)
        kept.flatten()[0].item()
    assert x.tolist() == [0, 1, 2]
    assert_device_is_usable(device)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("sparse", lambda x: x.to_sparse()),
        ("sparse", lambda x: x.to_sparse_csr()),
        ("sparse", lambda x: x.cpu().to_sparse().to(x.device)),
        ("sparse", lambda x: x.cpu().to_sparse_csr().to(x.device)),
        ("sparse", lambda x: torch.sparse_coo_tensor([[0]], [1.0], (2,), device=x.device)),
        ("sparse", lambda x: torch.zeros(2, layout=torch.sparse_coo, device=x.device)),
        ("quantized", lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)),
        ("quantized", lambda x: torch.quantize_per_tensor(x.cpu(), 0.1, 0, torch.qint8).to(x.device)),
    ],
)
def test_other_layouts_are_refused(kind, make, device):
    with pytest.raises(NotImplementedError, match=f"only dense tensors, and no {kind}"):
        make(torch.eye(2).to(device))
    assert_device_is_usable(device)
