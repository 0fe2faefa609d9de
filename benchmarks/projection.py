"""The evolved projection: its speed against a NumPy loop, and its accuracy against PCA, UMAP and LDA."""

from contextlib import closing
from functools import partial

import numpy as np
import umap
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, silhouette_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.inputs import create_vectors
from benchmarks.measurement import measure_seconds, print_result
from evoslide import EvolutionaryProjection
from evoslide.extraction.config import ExtractionConfig
from evoslide.extraction.engine import ExtractionEngine
from evoslide.training.tumour_data import encode_images


def evolve_with_numpy(rows, labels, generations):
    """Run OKEN's Algorithm 1 with the paper's settings, in plain NumPy and scikit-learn."""
    rng = np.random.default_rng(0)
    matrices = rng.normal(0, 0.01, (5, rows.shape[1], 2)).astype(np.float32)
    for _ in range(generations):
        batch_indices = rng.choice(len(rows), 206, replace=False)
        batch = rows[batch_indices]
        scores = np.array([silhouette_score(batch @ matrix, labels[batch_indices]) for matrix in matrices])
        matrices = matrices[np.argsort(-scores)]
        parents = matrices[:2]
        for child in range(2, 5):
            matrices[child] = parents.mean(axis=0) if rng.random() < 0.4 else parents[rng.integers(2)]
            if rng.random() < 0.8:
                matrices[child] += rng.normal(0, 0.01, matrices[child].shape)


def bench_speed(data_directory, scratch_directory):
    """Time the paper preset, and extrapolate the NumPy loop to the same 30,000 generations."""
    rows, labels = create_vectors(824, 1024, 2)
    EvolutionaryProjection(preset="paper", generations=5).fit(rows, labels)  # compile the kernels
    evoslide_seconds = measure_seconds(
        partial(EvolutionaryProjection(preset="paper", random_state=0).fit, rows, labels)
    )
    numpy_seconds = 30 * measure_seconds(partial(evolve_with_numpy, rows, labels, 1000))
    print_result("30,000 generations", evoslide_seconds, unit="s")
    title = f"speed-up over NumPy ({numpy_seconds:.0f} s, from 1,000 generations)"
    print_result(title, numpy_seconds / evoslide_seconds, at_least=25)


def create_reducers():
    """Return the unfitted transformers to compare, by name."""
    reducers = {
        "default": EvolutionaryProjection(random_state=0),
        "paper": EvolutionaryProjection(preset="paper", random_state=0),
        "PCA": PCA(2, random_state=0),
        "UMAP": umap.UMAP(random_state=0, n_jobs=1, compatibility_layout=False),
    }
    for shrinkage in (0.1, 0.3, 0.5, 0.7, 0.9):
        reducers[f"LDA {shrinkage}"] = LinearDiscriminantAnalysis("eigen", shrinkage)
        reducers[f"LDA {shrinkage}, standardised"] = make_pipeline(
            StandardScaler(), LinearDiscriminantAnalysis("eigen", shrinkage)
        )
    return reducers


def cross_validate_reducer(reducer, rows, labels, groups):
    """Return the mean held-out silhouette and logistic macro-F1 of `reducer`, over five grouped folds."""
    silhouettes, f1_scores = [], []
    for train, test in StratifiedGroupKFold(5, shuffle=True, random_state=0).split(rows, labels, groups):
        if isinstance(reducer, EvolutionaryProjection):
            reducer.fit(rows[train], labels[train], groups=groups[train])
        elif isinstance(reducer, umap.UMAP):
            reducer.fit(rows[train])  # unsupervised, as in the paper
        else:
            reducer.fit(rows[train], labels[train])
        train_codes, test_codes = reducer.transform(rows[train]), reducer.transform(rows[test])
        classifier = make_pipeline(StandardScaler(), LogisticRegression()).fit(train_codes, labels[train])
        silhouettes.append(silhouette_score(test_codes, labels[test]))
        f1_scores.append(f1_score(labels[test], classifier.predict(test_codes), average="macro"))
    return {"silhouette": np.mean(silhouettes), "F1": np.mean(f1_scores)}


def bench_lung_tiles(data_directory, scratch_directory):
    """Compare reducers on adenocarcinoma and squamous cell carcinoma tiles, grouped by source image."""
    class_directories = [data_directory / "lung_tiles" / name for name in ("lung_aca", "lung_scc")]
    paths = sorted(path for directory in class_directories for path in directory.glob("*.jpg"))
    with closing(ExtractionEngine(ExtractionConfig(), None)) as engine:
        rows = encode_images(engine, paths)
    labels = np.array([path.parent.name for path in paths])
    source_images = np.array([path.parent.name + path.name[:3] for path in paths])
    results = {
        name: cross_validate_reducer(reducer, rows, labels, source_images)
        for name, reducer in create_reducers().items()
    }

    for metric in ("silhouette", "F1"):
        scores = {name: result[metric] for name, result in results.items()}
        default_score = scores.pop("default")
        best_lda = max((name for name in scores if name.startswith("LDA")), key=scores.get)
        for name in ("paper", "PCA", "UMAP", best_lda):
            print_result(f"held-out {metric}, {name}", scores[name])
        print_result(f"held-out {metric}, default", default_score, at_least=max(scores.values()))
