"""Random programs under random shardings give what the CPU gives."""

import random

import pytest
import torch
from matrix_operations import OPERATIONS
from on_devices import on_devices

import torch_xla
import torch_xla.distributed.spmd as xs


def random_mesh(choices):
    devices = choices.sample(range(8), 8) if choices.random() < 0.3 else range(8)
    return xs.Mesh(devices, choices.choice([(8,), (2, 4), (4, 2), (2, 2, 2)]))


def random_spec(choices, mesh):
    dims = [[], [], []]  # The last is for the axes that replicate.
    for axis in choices.sample(range(len(mesh.mesh_shape)), len(mesh.mesh_shape)):
        choices.choice(dims).append(axis)
    return tuple(tuple(axes) or None for axes in dims[:2])


def run(seed, device):
    """Makes the same choices on either device."""
    choices = random.Random(seed)
    meshes = [random_mesh(choices) for _ in range(choices.choice([1, 1, 2]))]
    shape = [choices.choice([3, 4, 5, 8, 9, 16]) for _ in range(2)]

    def mark(tensor, chance):
        mesh = choices.choice(meshes)
        spec = random_spec(choices, mesh)
        if choices.random() < chance and device == "xla":
            xs.annotate_custom_sharding(tensor, mesh, spec)
        return tensor

    data = torch.randn(3, *shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    inputs = [mark(each.to(device, copy=True), 0.9).requires_grad_() for each in data]
    values = list(inputs)
    for name in choices.choices(list(OPERATIONS), k=5):
        values.append(mark(OPERATIONS[name](values[-1], choices.choice(values)), 0.4))
        if choices.random() < 0.1:
            torch_xla.sync()
    sum(value.sin().sum() for value in values).backward()
    return [tensor.detach().cpu() for tensor in (*values, *(each.grad for each in inputs))]


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 120))]
)
@on_devices()
def test_a_random_sharded_program_gives_the_cpus_values_and_gradients(seed):
    torch.testing.assert_close(run(seed, "xla"), run(seed, "cpu"))
