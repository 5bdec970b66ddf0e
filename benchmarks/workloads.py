"""Four training steps. Each builder gives a model, and a batch that the model turns into a loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

Workload = tuple[nn.Module, tuple[Tensor, ...]]


class Classifier(nn.Sequential):
    """Layers whose last dimension ends as class scores."""

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        return functional.cross_entropy(super().forward(inputs).flatten(end_dim=-2), labels.flatten())


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        branch: Tensor = super().forward(input)
        return input + branch


class CausalAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project_in = nn.Linear(width, 3 * width)
        self.project_out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.project_in(x).unflatten(-1, (3, self.heads, -1)).movedim((2, 3), (0, 2))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        output: Tensor = self.project_out(mixed.movedim(1, 2).flatten(2))
        return output


class AddPositions(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(length, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table


def mlp(depth: int = 12, width: int = 128) -> Workload:
    """Many small operators, so that the cost of recording and launching shows."""
    layers = [Residual(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(depth)]
    return Classifier(*layers, nn.Linear(width, 10)), (torch.randn(32, width), torch.randint(10, (32,)))


def gpt(depth: int = 4, width: int = 256, length: int = 128, vocabulary: int = 4096) -> Workload:
    """Matrix products."""
    layers: list[nn.Module] = [nn.Embedding(vocabulary, width), AddPositions(length, width)]
    for _ in range(depth):
        expand, contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        layers.append(Residual(nn.LayerNorm(width), CausalAttention(width, heads=4)))
        layers.append(Residual(nn.LayerNorm(width), expand, nn.GELU("tanh"), contract))
    model = Classifier(*layers, nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))
    return model, tuple(torch.randint(vocabulary, (8, length)) for _ in range(2))


def resnet(widths: tuple[int, ...] = (32, 64, 128), batch: int = 32, pixels: int = 32) -> Workload:
    """Convolutions and batch normalisation."""

    def unit(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)]

    layers: list[nn.Module] = []
    for before, width in zip((3, *widths), widths, strict=False):
        block = Residual(*unit(width, width), nn.ReLU(), *unit(width, width))
        layers += [*unit(before, width, stride=2 if layers else 1), nn.ReLU(), block, nn.ReLU()]
    model = Classifier(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))
    return model, (torch.randn(batch, 3, pixels, pixels), torch.randint(10, (batch,)))


class TransformersLoss(nn.Module):
    """A Transformers model, given its main input and the labels."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        loss: Tensor = self.model(inputs, labels=labels).loss
        return loss


def distilgpt2(length: int = 128, **config: float) -> Workload:
    """A real library's code, with dropout, a large vocabulary and tied weights. Its weights are random."""
    import transformers

    settings = transformers.GPT2Config.from_dict({"n_layer": 6, "use_cache": False, **config})
    tokens = torch.randint(settings.vocab_size, (2, length))
    return TransformersLoss(transformers.GPT2LMHeadModel(settings)), (tokens, tokens)


BUILDERS: dict[str, Callable[[], Workload]] = {
    build.__name__: build for build in (mlp, gpt, resnet, distilgpt2)
}
