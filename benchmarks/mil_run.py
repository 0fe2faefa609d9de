"""The baseline: five folds of gated-attention MIL (Ilse et al., 2018) in plain torch, with early stopping.

Usage: python mil_run.py BAG_DIRECTORY SHEET. Prints each fold's AUROC.
"""

import copy
import json
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, train_test_split
from torch import nn

HIDDEN_SIZE = 128
MAX_EPOCHS = 50
PATIENCE = 5
MIN_LOSS_DECREASE = 1e-3


class GatedAttentionMil(nn.Module):
    def __init__(self, feature_count):
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(feature_count, HIDDEN_SIZE), nn.ReLU())
        self.content = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE // 2)
        self.gate = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE // 2)
        self.score = nn.Linear(HIDDEN_SIZE // 2, 1)
        self.classifier = nn.Linear(HIDDEN_SIZE, 1)

    def forward(self, tiles):
        hidden = self.embedding(tiles)
        weights = self.score(self.content(hidden).tanh() * self.gate(hidden).sigmoid()).softmax(0)
        return self.classifier(weights.T @ hidden)[0]


def read_bag(path):
    with h5py.File(path) as file:
        return torch.from_numpy(file["features"][:])


def predict_logits(model, bags, indices):
    with torch.no_grad():
        return torch.cat([model(bags[index]) for index in indices])


def train_fold(bags, labels, indices):
    """Return the model of the epoch with the lowest loss on 15 % of `indices`."""
    train_indices, validation_indices = train_test_split(
        indices, test_size=0.15, stratify=labels[indices], random_state=0
    )
    model, compute_loss = GatedAttentionMil(bags[0].shape[1]), nn.BCEWithLogitsLoss()
    optimiser = torch.optim.Adam(model.parameters(), 2e-4, weight_decay=1e-5)
    best_loss, best_epoch, best_model = np.inf, 0, model
    for epoch in range(MAX_EPOCHS):
        for index in np.random.default_rng(epoch).permutation(train_indices):
            optimiser.zero_grad()
            compute_loss(model(bags[index]), labels[[index]]).backward()
            optimiser.step()
        loss = compute_loss(predict_logits(model, bags, validation_indices), labels[validation_indices])
        if loss < best_loss - MIN_LOSS_DECREASE:
            best_loss, best_epoch, best_model = loss, epoch, copy.deepcopy(model)
        if epoch - best_epoch >= PATIENCE:
            break
    return best_model


def main():
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    sheet = pd.read_csv(sys.argv[2])
    bags = [read_bag(Path(sys.argv[1], f"{slide_id}.h5")) for slide_id in sheet["slide_id"]]
    labels = torch.tensor((sheet["label"] == "positive").to_numpy(), dtype=torch.float32)
    aurocs = []
    for indices, test_indices in StratifiedKFold(5).split(labels, labels):
        logits = predict_logits(train_fold(bags, labels, indices), bags, test_indices)
        aurocs.append(roc_auc_score(labels[test_indices], logits))
    print(json.dumps(aurocs))


if __name__ == "__main__":
    main()
