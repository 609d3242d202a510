"""SWAG inside a plain PyTorch loop, without Ray: the last weights, SWA and SWAG on digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from multiswag import SWAG, Mixture, Posterior

if __name__ == "__main__":
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels, train, test = pixels.float() / 16, slice(1200), slice(1200, None)
    loader = DataLoader(TensorDataset(pixels[train], labels[train]), 50, shuffle=True)

    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-3)
    swag = SWAG(model, rank=10)
    for epoch in range(25):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        if epoch >= 10:
            swag.collect()

    posterior = swag.posterior()
    choices = {"SGD": Posterior.from_model(model), "SWA": posterior.at_mean(), "SWAG": posterior}
    for name, choice in choices.items():
        prediction = Mixture([choice]).predict(model, pixels[test], samples=20, bn_data=loader)
        nll = -prediction.log_prob(labels[test]).mean()
        accuracy = (prediction.mean.argmax(dim=1) == labels[test]).float().mean()
        print(f"{name:5} NLL {nll:.3f}  accuracy {accuracy:.1%}")
