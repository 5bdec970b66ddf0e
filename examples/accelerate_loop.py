"""A training loop with Accelerate, which chooses the xla device because `torch_xla` is installed.

python examples/accelerate_loop.py
CPU_NUM_DEVICES=2 accelerate launch --tpu --main_training_function main examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from spirals import classifier, spirals
from torch.utils.data import DataLoader


def main() -> None:
    accelerator = Accelerator()
    set_seed(0)  # Every process must start from the same weights.
    model = classifier()
    model, optimizer, training, validation = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), lr=0.02),
        DataLoader(spirals(1024, seed=0), 64, shuffle=True),
        DataLoader(spirals(250, seed=1), 64),
    )

    for _ in range(4):
        for points, arms in training:  # Each new batch ends the step before it.
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.cross_entropy(model(points), arms))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    with torch.no_grad():
        hits = [
            accelerator.gather_for_metrics(model(points).argmax(dim=1) == arms) for points, arms in validation
        ]
    accuracy = torch.cat(hits).float().mean().item()
    accelerator.print(f"Accuracy on {accelerator.num_processes} x {accelerator.device}: {accuracy:.3f}")


if __name__ == "__main__":
    main()
