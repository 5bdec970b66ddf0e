"""A small problem for Lightning, of either major version, and its solution by plain PyTorch on the CPU."""

import torch
from torch.utils.data import DataLoader, TensorDataset

ROWS = 16
INPUTS, TARGETS = torch.randn(2, ROWS, 3, generator=torch.Generator().manual_seed(0))


def network():
    """Its first and last layers share their weight."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 3))
    layers[2].weight = layers[0].weight
    return layers


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss_of(model, batch=(INPUTS, TARGETS)):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def loader(ranks):
    """An epoch is one step over all the rows, so that their order does not matter."""
    return DataLoader(TensorDataset(INPUTS, TARGETS), ROWS // ranks)


def trained(steps, max_norm=float("inf")):
    model = network()
    optimizer = optimizer_for(model)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return model


def assert_same_weights(model, reference, **tolerances):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False, **tolerances)


class Hooks:
    """The body of a `LightningModule`."""

    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch, index):
        assert batch[0].device.type == self.device.type == "xla"
        return loss_of(self.network, batch)

    def validation_step(self, batch, index):
        self.log("loss", loss_of(self.network, batch), sync_dist=True)
        self.log("ranks", torch.ones((), device=self.device), sync_dist=True, reduce_fx="sum")

    def test_step(self, batch, index):
        self.validation_step(batch, index)

    def predict_step(self, batch, index):
        return self.network(batch[0])

    def configure_optimizers(self):
        return optimizer_for(self)
