"""Lightning 1.9.5, whose TPUSpawnStrategy uses names that torch_xla has since dropped."""

import os

import pytest
import regression
import torch
from forked import SERVING, forked
from regression import assert_same_weights, loader, loss_of, trained

PACKAGES = "lightning1"
pytestmark = pytest.mark.slow
on_8_cores = forked(LAZULI_EMULATE_TPU="8")

if SERVING:
    # It looks for a TPU as it is imported.
    os.environ["LAZULI_EMULATE_TPU"] = "8"
    import pytorch_lightning as lightning
    from pytorch_lightning.accelerators import TPUAccelerator
    from pytorch_lightning.plugins import PrecisionPlugin, TPUPrecisionPlugin
    from pytorch_lightning.strategies import DDPStrategy, TPUSpawnStrategy
    from pytorch_lightning.trainer.connectors.logger_connector.result import _Sync
    from pytorch_lightning.utilities.exceptions import MisconfigurationException

    import torch_xla.distributed.xla_multiprocessing as xmp

    assert lightning.__version__ == "1.9.5"

    class Module(regression.Hooks, lightning.LightningModule):
        pass

    class Debugged(Module):
        def on_train_start(self):
            assert os.environ["PT_XLA_DEBUG"] == "1"

        def teardown(self, stage):
            assert "PT_XLA_DEBUG" not in os.environ


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from zip(regression.INPUTS, regression.TARGETS, strict=True)


@on_8_cores
def test_the_strategy_chooses_the_tpu_accelerator():
    for options in {"accelerator": "tpu", "devices": 8}, {"tpu_cores": 8}:
        trainer = lightning.Trainer(strategy=TPUSpawnStrategy(), **options)
        assert (type(trainer.strategy), type(trainer.accelerator)) == (TPUSpawnStrategy, TPUAccelerator)


@on_8_cores
def test_another_precision_or_strategy_is_refused():
    with pytest.raises(ValueError, match="can only be used with a `TPUPrecisionPlugin`"):
        lightning.Trainer(
            strategy=TPUSpawnStrategy(TPUAccelerator(), precision_plugin=PrecisionPlugin()), devices=8
        )
    with pytest.raises(ValueError, match="can only be used with a `SingleTPUStrategy`"):
        lightning.Trainer(
            strategy=DDPStrategy(TPUAccelerator(), precision_plugin=TPUPrecisionPlugin()), devices=8
        )


@on_8_cores
def test_a_loader_without_a_length_is_refused():
    endless = torch.utils.data.DataLoader(Endless())
    with pytest.raises(MisconfigurationException, match="TPUs do not currently support"):
        TPUSpawnStrategy().process_dataloader(endless)
    for stage in "train", "val", "test", "predict":
        module = Module()
        module.trainer = lightning.Trainer()
        module.trainer._data_connector.attach_dataloaders(module, **{f"{stage}_dataloaders": endless})
        with pytest.raises(MisconfigurationException, match="TPUs do not currently support"):
            TPUSpawnStrategy().connect(module)


@on_8_cores
def test_a_sum_over_8_ranks_is_8_and_a_wrapped_loader_has_its_dataset():
    def check(rank):
        strategy, plain = TPUSpawnStrategy(), loader(8)
        strategy.setup_distributed()
        assert (
            _Sync(strategy.reduce, _should=True, _op=torch.distributed.ReduceOp.SUM)(torch.tensor([1.0])) == 8
        )
        assert strategy.broadcast(f"from {rank}") == "from 0"
        assert strategy.process_dataloader(plain).dataset is plain.dataset

    xmp.spawn(check, start_method="fork")


@pytest.mark.parametrize("devices", [1, 8])
@on_8_cores
def test_training_in_debug_mode_follows_the_cpu(devices):
    class Checked(Debugged):
        def on_train_end(self):
            assert self.trainer.strategy.root_device == torch.device("xla", 0)

    module, reference = Checked(), trained(3)
    strategy = TPUSpawnStrategy(debug=True)
    trainer = lightning.Trainer(accelerator="tpu", devices=devices, strategy=strategy, max_epochs=3)
    trainer.fit(module, loader(devices), loader(devices))
    assert "PT_XLA_DEBUG" not in os.environ
    assert_same_weights(module.network, reference)
    assert trainer.test(module, loader(devices), ckpt_path="best") == [
        pytest.approx({"loss": loss_of(reference).item(), "ranks": devices})
    ]
