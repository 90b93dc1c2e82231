"""A Lightning classifier of handwritten digits. The logger is the only change."""

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

from layerboard.lightning import BoardLogger


class Classifier(pl.LightningModule):
    def __init__(self, width=64, learning_rate=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.hidden = nn.Linear(64, width)
        self.relu = nn.ReLU()
        self.scores = nn.Linear(width, 10)

    def forward(self, pixels):
        return self.scores(self.relu(self.hidden(pixels)))

    def training_step(self, batch, batch_idx):
        pixels, labels = batch
        loss = F.cross_entropy(self(pixels), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        pixels, labels = batch
        self.log("val_accuracy", (self(pixels).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.learning_rate)


if __name__ == "__main__":
    pl.seed_everything(0)
    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels))
    training, validation = random_split(digits, [0.8, 0.2])

    trainer = pl.Trainer(logger=BoardLogger(), max_epochs=8, log_every_n_steps=10)
    trainer.fit(Classifier(), DataLoader(training, 64, shuffle=True), DataLoader(validation, 512))
