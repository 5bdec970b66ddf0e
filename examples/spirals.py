"""A classification problem that needs no download, and a network for it."""

import torch
from torch.utils.data import TensorDataset

ARMS = 3


def spirals(points: int, seed: int) -> TensorDataset:
    """Returns points in the plane, each with the number of the arm that it lies on."""
    generator = torch.Generator().manual_seed(seed)
    arms = torch.arange(points) % ARMS
    radii = 0.3 + 2 * torch.rand(points, generator=generator)
    angles = 2 * torch.pi * arms / ARMS + 1.5 * radii + 0.2 * torch.randn(points, generator=generator)
    return TensorDataset(torch.stack([radii * angles.cos(), radii * angles.sin()], dim=1), arms)


def classifier() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(2, 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, 64),
        torch.nn.ReLU(),
        torch.nn.Linear(64, ARMS),
    )
