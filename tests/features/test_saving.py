"""Copying, pickling, saving and printing."""

import collections
import copy
import io
import pickle
import stat
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from support import to_cpu
from torch import nn

import torch_xla.core.xla_model as xm
from torch_xla.utils import serialization


def through_file(data, save_options=None, **options):
    file = io.BytesIO()
    torch.save(data, file, **(save_options or {}))
    return torch.load(io.BytesIO(file.getvalue()), **options)


LEGACY = {"_use_new_zipfile_serialization": False}
LEGACY_LOADS_SAFELY = torch.__version__ < "2.16"

DUPLICATORS = {
    "deepcopy": copy.deepcopy,
    "torch.save": through_file,
    "torch.save, not weights_only": lambda data: through_file(data, weights_only=False),
    "torch.save, legacy": lambda data: through_file(data, LEGACY, weights_only=LEGACY_LOADS_SAFELY),
    "pickle": lambda data: pickle.loads(pickle.dumps(data)),
    "multiprocessing": lambda data: pickle.loads(ForkingPickler.dumps(data)),
}


def assortment(device):
    base = torch.arange(12.0).view(3, 4).to(device) + 1
    dtypes = torch.bool, torch.int64, torch.bfloat16, torch.uint16, torch.float8_e5m2, torch.complex64
    tensors = [torch.ones(2, dtype=dtype).to(device) for dtype in dtypes]
    tensors += [base, base.t()[1::2], base[0, 0], base[:1].expand(2, 4), torch.empty(0, 2, device=device)]
    return [*tensors, nn.Parameter(base * 2), (base * 3).requires_grad_()]


@pytest.mark.parametrize("how", DUPLICATORS)
def test_a_duplicate_has_the_same_values_and_properties(how):
    def describe(x):
        return type(x), x.device, x.dtype, x.stride(), x.storage_offset(), x.requires_grad, x.tolist()

    # In these two ways, PyTorch cannot rebuild its newer dtypes on any device.
    unsupported = torch.storage._new_dtypes() if how in ("pickle", "torch.save, legacy") else ()
    tensors = [x for x in assortment("xla:1") if x.dtype not in unsupported]
    duplicates = DUPLICATORS[how](tensors)
    assert list(map(describe, duplicates)) == list(map(describe, tensors))
    duplicates[0].zero_()
    assert tensors[0].tolist() == [True, True]


@pytest.mark.parametrize("how", ["deepcopy", "torch.save", "torch.save, legacy"])
def test_views_of_one_storage_still_share_it(device, how):
    base = torch.zeros(2, 2, device=device)
    whole, column = DUPLICATORS[how]([base, base[:, 1]])
    column.fill_(1)
    assert whole.tolist() == [[0, 1], [0, 1]] and base.tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("how", ["deepcopy", "torch.save"])
def test_conjugate_and_negative_views_keep_their_values(device, how):
    conjugate = torch.tensor([1 + 2j], device=device).conj()
    assert [DUPLICATORS[how](x).item() for x in (conjugate, conjugate.imag)] == [1 - 2j, -2]


def test_a_shallow_copy_shares_and_a_deep_one_has_the_gradient_and_attributes(device):
    x = torch.zeros(2, device=device)
    x.grad, x.label = torch.ones(2, device=device), "weights"
    deep = copy.deepcopy(x)
    copy.copy(x).add_(5)
    assert (x.tolist(), deep.tolist(), deep.grad.tolist(), deep.label) == ([5, 5], [0, 0], [1, 1], "weights")


class Tagged(torch.Tensor):
    __slots__ = ("tag",)


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_subclass_keeps_its_type_and_slots(device, how):
    x = torch.ones(1, device=device).as_subclass(Tagged)
    x.tag = "ones"
    duplicate = DUPLICATORS[how](x)
    assert (type(duplicate), duplicate.tag, duplicate.device, duplicate.item()) == (Tagged, "ones", device, 1)


@pytest.mark.parametrize("save_options", [{}, LEGACY])
@pytest.mark.parametrize(
    ("source", "location", "target"),
    [
        ("cpu", "xla", "xla:0"),
        ("cpu", torch.device("xla:1"), "xla:1"),
        ("xla:0", {"xla:0": "xla:1"}, "xla:1"),
        ("xla:1", lambda storage, _: storage, "cpu"),
        ("cpu", lambda storage, _: storage.to(device="xla:1"), "xla:1"),
    ],
)
def test_every_form_of_map_location(source, location, target, save_options):
    safely = LEGACY_LOADS_SAFELY or not save_options
    loaded = through_file(
        torch.arange(3.0).to(source), save_options, map_location=location, weights_only=safely
    )
    assert (str(loaded.device), (loaded + 1).tolist()) == (target, [1, 2, 3])


def test_loading_onto_a_missing_device_is_refused():
    with pytest.raises(IndexError, match="xla:7 is out of range"):
        through_file(torch.ones(1), map_location="xla:7")


def test_a_mapped_file_loads_onto_the_device(device, tmp_path):
    torch.save(torch.arange(3, device=device), tmp_path / "file.pt")
    loaded = torch.load(tmp_path / "file.pt", mmap=True)
    assert (loaded.device, loaded.tolist()) == (device, [0, 1, 2])


def tied_model(device):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    return model.to(device)


def test_safetensors_round_trip(device, tmp_path):
    tensors = {
        "a": torch.arange(4.0, device=device) * 2,
        "b": torch.ones(2, dtype=torch.bfloat16, device=device),
    }
    safetensors.torch.save_file(tensors, tmp_path / "file")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "file"), to_cpu(tensors))
    loaded = safetensors.torch.load_file(tmp_path / "file", device="xla:0")
    assert loaded["a"].device == device
    torch.testing.assert_close(to_cpu(loaded), to_cpu(tensors))


def test_safetensors_finds_tied_weights(device, tmp_path):
    saved, loaded = tied_model(device), tied_model(device)
    safetensors.torch.save_model(saved, tmp_path / "file")
    assert len(safetensors.torch.load_file(tmp_path / "file")) == 2
    safetensors.torch.load_model(loaded, tmp_path / "file")
    torch.testing.assert_close(to_cpu(loaded.state_dict()), to_cpu(saved.state_dict()))


def test_printing(device):
    x = torch.tensor([1.5, 2.0], device=device, requires_grad=True)
    assert repr(x) == "tensor([1.5000, 2.0000], device='xla:0', requires_grad=True)"
    assert repr(x * 2) == "tensor([3., 4.], device='xla:0', grad_fn=<MulBackward0>)"
    assert (
        repr(torch.tensor(3, dtype=torch.int8, device=device))
        == "tensor(3, device='xla:0', dtype=torch.int8)"
    )
    assert repr(torch.empty(0, 2, device=device)) == "tensor([], device='xla:0', size=(0, 2))"
    assert f"{x.sum():.2f}" == "3.50"


def test_xm_save_writes_cpu_tensors_wherever_they_are_nested(device, tmp_path):
    model = tied_model(device)
    xm.save(
        {"model": model.state_dict(), "recent": collections.deque([model[1].bias * 2])}, tmp_path / "file"
    )
    assert b"xla:0" not in (tmp_path / "file").read_bytes()
    loaded = torch.load(tmp_path / "file", weights_only=False)
    torch.testing.assert_close(loaded["model"], to_cpu(model.state_dict()))
    torch.testing.assert_close(loaded["recent"][0], model[1].bias.cpu() * 2)
    assert loaded["model"]["0.weight"].is_set_to(loaded["model"]["1.weight"])


def test_xm_save_takes_an_open_file(device):
    file = io.BytesIO()
    xm.save([torch.ones(1, device=device)], file)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), [torch.ones(1)])


class Unsavable:
    def __reduce__(self):
        raise OSError("no space left")


@pytest.mark.parametrize(("save", "load"), [(xm.save, torch.load), (serialization.save, serialization.load)])
def test_a_file_is_replaced_whole_or_not_at_all(device, tmp_path, save, load):
    path = tmp_path / "file"
    save([torch.ones(1, device=device)], path)
    path.chmod(0o640)
    files = set(tmp_path.rglob("*"))
    with pytest.raises(OSError, match="no space left"):
        save([torch.zeros(1, device=device), Unsavable()], path)
    assert set(tmp_path.rglob("*")) == files and load(path)[0].item() == 1
    save([torch.zeros(1, device=device)], path)
    assert len(set(tmp_path.rglob("*"))) == len(files) and load(path)[0].item() == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_serialization_round_trip_survives_a_move(device, tmp_path):
    data = {"model": tied_model(device).state_dict(), "others": (torch.ones(1), 3)}
    (tmp_path / "old").mkdir()
    serialization.save(data, str(tmp_path / "old/file"))
    assert len(list(tmp_path.rglob("tensor_*.pt"))) == 2
    (tmp_path / "old").rename(tmp_path / "new")
    torch.testing.assert_close(serialization.load(tmp_path / "new/file"), to_cpu(data))


@pytest.mark.parametrize("version", ["torch_xla's", 1])
def test_serialization_loads_each_version_of_its_format(tmp_path, version):
    main, folder = {"x": serialization.TensorReference(0)}, tmp_path / "file.tensors"
    if version == 1:
        main, folder = (
            {"lazuli_serialization_version": 1, "folder": "save_0", "data": main},
            folder / "save_0",
        )
    folder.mkdir(parents=True)
    torch.save(main, tmp_path / "file")
    torch.save(torch.arange(2), folder / "tensor_0.pt")
    torch.testing.assert_close(serialization.load(tmp_path / "file"), {"x": torch.arange(2)})


def test_serialization_refuses_a_later_format(tmp_path):
    torch.save({"lazuli_serialization_version": 2}, tmp_path / "file")
    with pytest.raises(ValueError, match="newer release"):
        serialization.load(tmp_path / "file")
