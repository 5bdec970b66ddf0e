"""The steps of random programs."""

import torch
from torch.nn import functional


def write_through_view(x, y):
    x = x.clone()
    x[1:, ::2] = y[1:, ::2] * 2
    return x


# Each takes two matrices of one shape, and gives a third.
OPERATIONS = {
    "add": lambda x, y: x + y,
    "multiply": lambda x, y: x * y.tanh(),
    "where": lambda x, y: torch.where(x > 0.123, x, y),
    "matmul": lambda x, y: (x @ y.t()).tanh() @ y / 4,
    "softmax": lambda x, y: x.softmax(0) + y.log_softmax(1),
    "layer_norm": lambda x, y: functional.layer_norm(x, x.shape[1:], y[0], y[1], eps=0.1),
    "reduce": lambda x, y: x.mean(0) + y.logsumexp(1, keepdim=True),
    "cumsum": lambda x, y: x.cumsum(0) - y.cumsum(1),
    "reshape": lambda x, y: x.t().reshape(y.shape) + y,
    "flip_and_roll": lambda x, y: x.flip(0) + y.roll(2, 1),
    "cat": lambda x, y: torch.cat([x[:1], y[1:]]),
    "pad": lambda x, y: functional.pad(x[:, 1:], (0, 1), value=0.5) + y,
    "sort": lambda x, y: (x + torch.arange(x.shape[1], device=x.device) * 0.37).sort(1).values + y,
    "embedding": lambda x, y: functional.embedding(torch.arange(len(x), device=x.device) // 2, x) + y,
    "index_add": lambda x, y: x.index_add(1, torch.arange(x.shape[1], device=x.device) % 2, y),
    "gather": lambda x, y: x.gather(1, (y * 7.3).long() % x.shape[1]) + y,
    "scatter_add": lambda x, y: x.scatter_add(0, (y * 7.3).long() % len(x), y),
    "cross_entropy": lambda x, y: y + functional.cross_entropy(x, y.argmax(1), reduction="none")[:, None],
    "max_pool": lambda x, y: functional.max_pool2d((x + y.cumsum(0).sin())[None], 3, 1, 1)[0],
    "stack": lambda x, y: torch.stack([x, y.sin()]).prod(0),
    "convolution": lambda x, y: functional.conv2d(x[None, None], y[None, None, :3, :3], padding=1)[0, 0] / 3,
    "write_through_view": write_through_view,
}
