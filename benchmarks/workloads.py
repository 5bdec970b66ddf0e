"""Training steps. Each builder gives a model, and a batch that the model turns into a loss."""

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


def gpt(
    depth: int = 4,
    width: int = 256,
    length: int = 128,
    vocabulary: int = 4096,
    heads: int = 4,
    batch: int = 8,
) -> Workload:
    """Matmuls."""
    layers: list[nn.Module] = [nn.Embedding(vocabulary, width), AddPositions(length, width)]
    for _ in range(depth):
        expand, contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        layers.append(Residual(nn.LayerNorm(width), CausalAttention(width, heads)))
        layers.append(Residual(nn.LayerNorm(width), expand, nn.GELU("tanh"), contract))
    model = Classifier(*layers, nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))
    return model, tuple(torch.randint(vocabulary, (batch, length)) for _ in range(2))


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


def from_transformers(name: str, inputs: Tensor, labels: Tensor, /, **settings: object) -> Workload:
    import transformers

    model_class = getattr(transformers, name)
    return TransformersLoss(model_class(model_class.config_class(**settings))), (inputs, labels)


_SMALL_TRANSFORMER = {"hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6}


def bert() -> Workload:
    """An encoder with dropout in its attention."""
    batch = torch.randint(8192, (8, 128)), torch.randint(2, (8,))
    return from_transformers(
        "BertForSequenceClassification", *batch, vocab_size=8192, intermediate_size=1536, **_SMALL_TRANSFORMER
    )


def llama() -> Workload:
    """RMS normalisation, rotary positions, gated layers and shared heads."""
    tokens = torch.randint(8192, (2, 512))
    settings = {"vocab_size": 8192, "intermediate_size": 1024, "num_key_value_heads": 2, "use_cache": False}
    return from_transformers("LlamaForCausalLM", tokens, tokens, **settings, **_SMALL_TRANSFORMER)


def vit() -> Workload:
    """197 positions, which no block size divides."""
    batch = torch.randn(4, 3, 224, 224), torch.randint(2, (4,))
    return from_transformers(
        "ViTForImageClassification", *batch, intermediate_size=1536, **_SMALL_TRANSFORMER
    )


def convnext() -> Workload:
    """Depthwise convolutions, and changes of layout."""
    batch = torch.randn(8, 3, 128, 128), torch.randint(2, (8,))
    return from_transformers(
        "ConvNextForImageClassification", *batch, depths=[1, 1, 3, 1], hidden_sizes=[64, 128, 256, 512]
    )


class Recurrent(nn.LSTM):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        output: Tensor = super().forward(x)[0]
        return output


def lstm(width: int = 256, vocabulary: int = 4096) -> Workload:
    """Many small matmuls, each of which needs the one before."""
    layers = nn.Embedding(vocabulary, width), Recurrent(width, width, 2, batch_first=True)
    model = Classifier(*layers, nn.Linear(width, vocabulary))
    return model, tuple(torch.randint(vocabulary, (16, 64)) for _ in range(2))


def moe() -> Workload:
    """Each token goes to two of eight experts."""
    tokens = torch.randint(8192, (2, 256))
    settings = {"vocab_size": 8192, "intermediate_size": 512, "num_key_value_heads": 2, "use_cache": False}
    return from_transformers("MixtralForCausalLM", tokens, tokens, **settings, **_SMALL_TRANSFORMER)


class TimedBlock(nn.Module):
    """Two convolutions with group normalisation, and the time's embedding added between them."""

    def __init__(self, inputs: int, outputs: int, time_width: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1))
            for width in (inputs, outputs)
        )
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(time_width, outputs))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        output: Tensor = self.skip(x) + self.second(self.first(x) + self.time(time)[..., None, None])
        return output


class Denoiser(nn.Module):
    """A UNet of two levels, with attention at the lower."""

    def __init__(self, width: int) -> None:
        super().__init__()
        wide, timed = 2 * width, 4 * width
        self.time = nn.Sequential(nn.Linear(width, timed), nn.SiLU(), nn.Linear(timed, timed))
        self.enter, self.down = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, width, 3, 2, padding=1)
        sizes = (width, width), (width, wide), (wide, wide), (wide + width, width)
        self.blocks = nn.ModuleList(TimedBlock(*pair, timed) for pair in sizes)
        self.norm, self.attention = nn.GroupNorm(8, wide), nn.MultiheadAttention(wide, 4, batch_first=True)
        self.leave = nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, 3, 3, padding=1))
        self.frequencies = nn.Buffer(torch.logspace(0, -4, width // 2))

    def forward(self, images: Tensor, noise: Tensor, steps: Tensor) -> Tensor:
        angles = steps[:, None] * self.frequencies
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        upper = self.blocks[0](self.enter(images + noise), time)
        lower = self.blocks[1](self.down(upper), time)
        pixels = self.norm(lower).flatten(2).mT
        lower = lower + self.attention(pixels, pixels, pixels, need_weights=False)[0].mT.reshape(lower.shape)
        lower = functional.interpolate(self.blocks[2](lower, time), scale_factor=2)
        return functional.mse_loss(self.leave(self.blocks[3](torch.cat([lower, upper], 1), time)), noise)


def unet() -> Workload:
    """A diffusion model's step."""
    return Denoiser(64), (torch.randn(8, 3, 32, 32), torch.randn(8, 3, 32, 32), torch.randint(1000, (8,)))


class LowRank(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.frozen(x) + self.up(self.down(x)) * 2
        return output


def lora() -> Workload:
    """`llama` with frozen weights, and adapters on its queries and values."""
    model, batch = llama()
    model.requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and name.endswith(("q_proj", "v_proj")):
            model.set_submodule(name, LowRank(layer))
    return model, batch


class CachedAttention(nn.Module):
    """One new token attends to a static cache, and goes into its last place."""

    keys: Tensor
    values: Tensor
    place: Tensor

    def __init__(self, batch: int, heads: int, length: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width, bias=False)
        for name in "keys", "values":
            self.register_buffer(name, torch.randn(batch, heads, length, width // heads))
        self.register_buffer("place", torch.tensor([length - 1]))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).view(len(x), 3, self.keys.size(1), 1, -1).unbind(1)
        keys = self.keys.index_copy_(2, self.place, key)
        values = self.values.index_copy_(2, self.place, value)
        return functional.scaled_dot_product_attention(query, keys, values).flatten(1)


class Greedy(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return torch.argmax(super().forward(input), -1).sum()


def token(batch: int = 8, depth: int = 24, width: int = 256, vocabulary: int = 32768) -> Workload:
    """Its forward pass is a step of greedy decoding, in bfloat16."""
    layers: list[nn.Module] = [nn.Embedding(vocabulary, width)]
    for _ in range(depth):
        layers.append(Residual(nn.RMSNorm(width), CachedAttention(batch, 4, 128, width)))
        layers.append(Residual(nn.RMSNorm(width), nn.Linear(width, width, bias=False), nn.SiLU()))
    model = Greedy(*layers, nn.Linear(width, vocabulary, bias=False))
    return model.bfloat16(), (torch.randint(vocabulary, (batch,)),)


class Product(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return (input @ self.weight).sum()


def matmul(side: int = 2048) -> Workload:
    """Its forward pass shows the most that the machine can do."""
    return Product(side, side, bias=False), (torch.randn(side, side),)


BUILDERS: dict[str, Callable[..., Workload]] = {
    build.__name__: build
    for build in (mlp, gpt, resnet, distilgpt2, bert, llama, vit, convnext, lstm, moe, unet, lora)
}
FROM_TRANSFORMERS = {"distilgpt2", "bert", "llama", "vit", "convnext", "moe", "lora"}

# These run only when named. The large ones are for an accelerator, which the usual ones would leave waiting.
ALL_BUILDERS: dict[str, Callable[..., Workload]] = {
    **BUILDERS,
    "matmul": matmul,
    "token": token,
    "gpt_large": lambda: gpt(depth=12, width=768, length=512, vocabulary=32768, heads=12),
    "resnet_large": lambda: resnet((64, 128, 256, 512), batch=128, pixels=64),
}
