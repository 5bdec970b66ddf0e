"""Compares an architecture's output, gradients and three optimizer steps on the device with the CPU's.

Run as a program, it prints the table of docs/models.md.
"""

import copy
import dataclasses

import torch
from architectures import ARCHITECTURES
from support import compiles, executions, to_cpu, to_device

import torch_xla
import torch_xla.debug.metrics as met

TOLERANCE = 1e-3


HEADINGS = ["Architecture", "Library", "Forward", "Gradients", "Three steps", "Programs a step", "Fallbacks"]


@dataclasses.dataclass
class Comparison:
    name: str
    errors: dict[str, float]
    fallbacks: list[str]
    # These two are of the last step.
    programs: int
    late_compiles: int

    def cells(self):
        errors = (f"{error:.0e}".replace("e-0", "e-") if error else "0" for error in self.errors.values())
        fallbacks = ", ".join(f"`{name.removeprefix('aten::')}`" for name in self.fallbacks) or "none"
        return [self.name, ARCHITECTURES[self.name][0], *errors, str(self.programs), fallbacks]


def _train(model, batch, after_step=lambda: None):
    """Returns the first step's results and gradients, and how far three steps move the weights and buffers."""
    before = {name: value.cpu().clone() for name, value in model.state_dict().items()}
    # With the usual eps, Adam blows up the rounding error of a gradient that should be zero, on the CPU too.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, eps=0.1)
    # Made beforehand, so that the first step is the same program as the others.
    for weight in model.parameters():
        zeros = {name: torch.zeros(weight.shape).to(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.tensor(0.0), **zeros}
    first = None
    model.train()
    for _ in range(3):
        optimizer.zero_grad()
        loss, output = model(**batch)
        loss.backward()
        optimizer.step()
        torch_xla.sync(wait=True)
        after_step()
        gradients = {
            name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None
        }
        first = first or to_cpu([{"loss": loss, "output": output}, gradients])
    return *first, {
        name: value.cpu().double() - before[name].double() for name, value in model.state_dict().items()
    }


def _error(actual, expected):
    """The worst tensor's, relative to its norm. One that should be zero is measured against the largest."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(value.norm() for value in expected.values())
    errors = [(actual[name] - value).norm() / (value.norm() + floor) for name, value in expected.items()]
    return torch.stack(errors).max().item()


def compare(name):
    torch.manual_seed(0)
    model, batch = ARCHITECTURES[name][1]()
    met.clear_all()
    counts = []
    on_device = copy.deepcopy(model).to("xla")
    actual = _train(on_device, to_device(batch), lambda: counts.append((executions(), compiles())))
    fallbacks = sorted(met.executed_fallback_ops())
    errors = dict(
        zip(["forward", "gradients", "steps"], map(_error, actual, _train(model, batch)), strict=True)
    )
    return Comparison(
        name, errors, fallbacks, *(now - before for before, now in zip(*counts[-2:], strict=True))
    )


def _print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    import import_timm  # noqa: F401

    _print_row(HEADINGS)
    _print_row(["---"] * len(HEADINGS))
    for name in ARCHITECTURES:
        _print_row(compare(name).cells())
