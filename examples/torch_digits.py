"""A small convolutional network on handwritten digits, watched by one added line."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from layerboard.torch import watch


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 3, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 3, padding=1)
        self.scores = nn.Linear(32 * 4 * 4, 10)

    def forward(self, images):
        features = F.relu(self.conv2(F.relu(self.conv1(images))))
        return self.scores(F.max_pool2d(features, 2).flatten(1))


def digit_batches():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    return DataLoader(TensorDataset(images, torch.tensor(digits.target)), 64, shuffle=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    model, batches = Classifier(), digit_batches()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    watcher = watch(model)

    for _ in range(5):
        for images, labels in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            watcher.log(loss=loss)
