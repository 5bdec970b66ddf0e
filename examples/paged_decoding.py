"""Serves several prompts at once from a paged cache, as vLLM does: python examples/paged_decoding.py

Prompts and single tokens share a step, and a finished request's pages go to the next. Every step has the same shapes,
so one program serves them all. The model is small and untrained; each answer is checked against plain decoding.
"""

import collections
import copy
import dataclasses
import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import torch_xla
import torch_xla.debug.metrics as met
from torch_xla.experimental.custom_kernel import ragged_paged_attention

VOCABULARY, WIDTH, LAYERS, HEADS, KV_HEADS, FEATURES = 256, 128, 2, 4, 2, 128
PAGES, PAGE_SIZE, PAGES_PER_REQUEST = 13, 16, 6
STEP_TOKENS, STEP_REQUESTS = 32, 4
# The tokens that only fill a step write here.
SPARE_PAGE = 0

# From a layer's number, queries [tokens, heads, features], and keys and values [tokens, kv_heads, 2, features].
Attend = Callable[[int, Tensor, Tensor], Tensor]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(PAGES_PER_REQUEST * PAGE_SIZE, WIDTH)
        self.inputs = nn.ModuleList(
            nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * FEATURES) for _ in range(LAYERS)
        )
        self.outputs = nn.ModuleList(nn.Linear(HEADS * FEATURES, WIDTH) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The most likely token after each."""
        x = self.tokens(tokens) + self.positions(positions)
        for layer, (project, mix) in enumerate(zip(self.inputs, self.outputs, strict=True)):
            heads = project(4 * functional.rms_norm(x, [WIDTH])).unflatten(1, (-1, FEATURES))
            attended = attend(layer, heads[:, :HEADS], heads[:, HEADS:].unflatten(1, (KV_HEADS, 2)))
            x = x + mix(functional.gelu(attended.flatten(1)))
        logits: Tensor = self.head(x)
        return logits.argmax(1)


@dataclasses.dataclass
class Request:
    tokens: list[int]
    length: int  # With the answer.
    cached: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)


def padded(values: list[int], length: int, filler: int = 0) -> list[int]:
    return values + [filler] * (length - len(values))


class Server:
    def __init__(self, model: Model) -> None:
        self.model = copy.deepcopy(model).to("xla")
        self.caches = [torch.zeros(PAGES, PAGE_SIZE, 2 * KV_HEADS, FEATURES).to("xla") for _ in range(LAYERS)]
        self.free_pages = [page for page in range(PAGES) if page != SPARE_PAGE]

    def serve(self, requests: list[Request]) -> int:
        """Appends each answer to its request's tokens, and returns the number of steps."""
        waiting, running, steps = collections.deque(requests), list[Request](), 0
        while waiting or running:
            while waiting and len(running) < STEP_REQUESTS and self.reserve_pages(waiting[0]):
                running.append(waiting.popleft())
            self.step(running)
            steps += 1
            for request in [each for each in running if len(each.tokens) == each.length]:
                running.remove(request)
                self.free_pages += request.pages
        return steps

    def reserve_pages(self, request: Request) -> bool:
        needed = -(-request.length // PAGE_SIZE)
        if needed <= len(self.free_pages):
            request.pages = [self.free_pages.pop() for _ in range(needed)]
        return bool(request.pages)

    def step(self, running: list[Request]) -> None:
        """Each request gets a token's room at least, so a long prompt takes several steps."""
        new: list[tuple[int, ...]] = []
        ends = []
        for later, request in zip(reversed(range(len(running))), running, strict=True):
            stop = min(len(request.tokens), request.cached + STEP_TOKENS - len(new) - later)
            for position in range(request.cached, stop):
                new.append((request.tokens[position], position, request.pages[position // PAGE_SIZE]))
            request.cached = stop
            ends.append(len(new))
        new += [(0, 0, SPARE_PAGE)] * (STEP_TOKENS - len(new))
        table = [padded(request.pages, PAGES_PER_REQUEST) for request in running]
        table += [padded([], PAGES_PER_REQUEST)] * (STEP_REQUESTS - len(running))
        lengths = padded([request.cached for request in running], STEP_REQUESTS)
        numbers = new, lengths, table, padded([0, *ends], STEP_REQUESTS + 1), [len(running)]
        on_device, *sequences = (torch.tensor(each, dtype=torch.int32).to("xla") for each in numbers)
        tokens, positions, pages = on_device.T

        def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            self.caches[layer][pages, positions % PAGE_SIZE] = kv.flatten(1, 2)
            return ragged_paged_attention(q, self.caches[layer], *sequences, sm_scale=FEATURES**-0.5)

        following = self.model(tokens, positions, attend).tolist()
        for request, end in zip(running, ends, strict=True):
            if request.cached == len(request.tokens):
                request.tokens.append(following[end - 1])


def plain_decoding(model: Model, tokens: list[int]) -> list[int]:
    """What the model says after each token, on the CPU and with no cache."""

    def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1) for x in (q, *kv.unbind(2)))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(
            0, 1
        )

    following: list[int] = model(torch.tensor(tokens), torch.arange(len(tokens)), attend).tolist()
    return following


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = Model()
    prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in (5, 70, 18, 1, 40, 33, 9, 52)]
    requests = [
        Request(list(prompt), len(prompt) + n) for prompt, n in zip(prompts, itertools.cycle([24, 8, 16]))
    ]
    steps = Server(model).serve(requests)
    right = sum(
        request.tokens[len(prompt) :] == plain_decoding(model, request.tokens[:-1])[len(prompt) - 1 :]
        for prompt, request in zip(prompts, requests, strict=True)
    )
    compiles = met.counter_value("UncachedCompile") or 0
    print(f"{len(requests)} requests in {steps} steps on {torch_xla.device()}; programs compiled: {compiles}")
    print(f"Answers that equal plain decoding on the CPU: {right} of {len(requests)}")


if __name__ == "__main__":
    main()
