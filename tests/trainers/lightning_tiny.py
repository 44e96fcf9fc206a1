"""A Lightning script with a bare `fit()`, shuffle and dropout. Of ours it has only the injected faults."""

import argparse

import inject
import lightning
import torch
from lightning.pytorch import strategies
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 4))

    def on_fit_start(self):
        torch.manual_seed(self.global_rank)

    def on_train_batch_start(self, batch, index):
        inject.before_step(self.global_step + 1, self)

    def training_step(self, batch):
        return (self.net(batch) - batch).square().mean()

    def on_before_optimizer_step(self, optimizer):
        inject.poison(self.global_step + 1, self)

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Sharded(Model):
    def configure_model(self):
        mesh = self.device_mesh["data_parallel"]
        torch.distributed.fsdp.fully_shard(self.net, mesh=mesh, reshard_after_forward=True)


class FSDPOnCPU(strategies.FSDPStrategy):
    """Lightning refuses the class itself without a GPU."""

    def _setup_model(self, model):
        return torch.distributed.fsdp.FullyShardedDataParallel(
            model, device_id=torch.device("cpu"), use_orig_params=True
        )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--steps", type=int, default=44)
    parser.add_argument("--save-every", type=int)
    options = parser.parse_args()
    torch.manual_seed(0)
    model, strategy, rows = Model(), options.strategy, torch.rand(64, 4)
    if strategy == "fsdp2":
        model, strategy = Sharded(), strategies.ModelParallelStrategy(2, 1)
    elif strategy == "fsdp":
        strategy = FSDPOnCPU(state_dict_type="sharded")
    saving = lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=options.save_every)
    trainer = lightning.Trainer(
        max_steps=options.steps, strategy=strategy, devices=options.devices, callbacks=[saving]
    )
    trainer.fit(model, DataLoader(rows, 2, shuffle=True), DataLoader(rows[:4], 2))
    if trainer.is_global_zero:
        inject.trace("export")


if __name__ == "__main__":
    main()
