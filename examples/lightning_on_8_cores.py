"""Trains a Lightning module on all the cores of a TPU, which need not be real.

LAZULI_EMULATE_TPU=8 python examples/lightning_on_8_cores.py
"""

import lightning
import torch
from spirals import classifier, spirals
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = classifier()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, arms = batch
        return torch.nn.functional.cross_entropy(self.network(points), arms)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        points, arms = batch
        self.log("accuracy", (self.network(points).argmax(dim=1) == arms).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.02)


def main() -> None:
    lightning.seed_everything(0)
    trainer = lightning.Trainer(accelerator="tpu", max_epochs=4, logger=False, enable_checkpointing=False)
    training, validation = (
        DataLoader(spirals(1024, seed=0), 16, shuffle=True),
        DataLoader(spirals(256, seed=1), 32),
    )
    trainer.fit(Classifier(), training, validation)
    print(f"Accuracy on {trainer.num_devices} cores: {trainer.callback_metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
