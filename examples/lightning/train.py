"""An ordinary Lightning script: a small classifier of points on two spirals."""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


def spirals(count):
    turn, label = torch.rand(count) * 6, torch.randint(2, (count,))
    angle = turn + torch.pi * label
    return TensorDataset(torch.stack([turn * angle.cos(), turn * angle.sin()], dim=1), label)


class Classifier(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Dropout(0.05), torch.nn.Linear(64, 2)
        )

    def training_step(self, batch):
        points, labels = batch
        loss = torch.nn.functional.cross_entropy(self.net(points), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        points, labels = batch
        self.log("accuracy", (self.net(points).argmax(dim=1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.02)
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args()

    lightning.seed_everything(0)
    train, held_out = DataLoader(spirals(1600), 32, shuffle=True), DataLoader(spirals(256), 256)
    trainer = lightning.Trainer(max_epochs=options.epochs)
    trainer.fit(Classifier(options.lr), train, held_out)
    trainer.save_checkpoint("out/model.ckpt", weights_only=True)
