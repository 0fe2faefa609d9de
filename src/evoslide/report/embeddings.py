"""Two-dimensional embeddings for scatter plots. Each function maps (points, dimensions) to (points, 2)."""

import numpy as np

from evoslide.reduction.baselines import fit_umap
from evoslide.tasks.sample import Sample
from evoslide.utils.arrays import Floats

MIN_TSNE_POINTS = 5
MAX_PERPLEXITY = 25


def take_first_two_axes(points: Floats) -> Floats:
    """Return the first two columns of `points`. A missing second column is zero."""
    return np.pad(points, ((0, 0), (0, 1)))[:, :2]


def compute_tsne(points: Floats) -> Floats:
    """Embed `points` by t-SNE. Too few, one-dimensional or identical points keep their first two axes."""
    from sklearn.manifold import TSNE

    if len(points) < MIN_TSNE_POINTS or points.shape[1] < 2 or not np.ptp(points, axis=0).any():
        return take_first_two_axes(points)
    perplexity = min(MAX_PERPLEXITY, (len(points) - 1) / 3)
    return np.asarray(
        TSNE(perplexity=perplexity, max_iter=400, random_state=0).fit_transform(points / np.abs(points).max())
    )


def compute_umap(points: Floats) -> Floats:
    """Embed `points` by UMAP, unless they have at most two dimensions already."""
    if points.shape[1] <= 2:
        return take_first_two_axes(points)
    indices = np.arange(len(points))  # UMAP reads neither labels nor patients
    return fit_umap(Sample(points, indices, indices), 2, 0).transform(points)
