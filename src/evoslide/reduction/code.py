"""The result of every reduction method: an affine map from an embedding to a low-dimensional code."""

from dataclasses import dataclass, replace

import numpy as np

from evoslide.utils.arrays import ArrayDict, Floats, Ints


@dataclass(frozen=True)
class Code:
    """A feature selection (`support`), a projection (`mean` and `matrix`), or the identity (neither)."""

    size: int  # the number of output dimensions
    head_size: int  # the leading dimensions that a head on slide codes reads; search and tile heads read them all
    support: Ints | None = None  # (size,): the indices of the selected features
    mean: Floats | None = None  # (features,)
    matrix: Floats | None = None  # (size, features)
    metric: Floats | None = None  # (size, size): search is Euclidean on codes @ metric

    @classmethod
    def from_support(cls, support: Ints | tuple[int, ...], metric: Floats | None = None) -> Code:
        """Create the code that selects the feature indices in `support`."""
        return cls(size=len(support), head_size=len(support), support=np.array(support, np.int64), metric=metric)

    @classmethod
    def from_matrix(cls, mean: Floats, matrix: Floats, head_size: int | None = None) -> Code:
        """Create the code `(rows - mean) @ matrix.T`. By default a head reads every dimension."""
        return cls(
            size=len(matrix),
            head_size=head_size or len(matrix),
            mean=mean.astype(np.float32),
            matrix=matrix.astype(np.float32),
        )

    def transform(self, rows: Floats) -> Floats:
        """Map embeddings (rows, features) to codes (rows, size)."""
        if self.support is not None:
            return rows[:, self.support]
        if self.mean is None or self.matrix is None:
            return rows
        return (rows - self.mean) @ self.matrix.T

    def to_search_space(self, codes: Floats) -> Floats:
        """Map `codes` (rows, size) to the space in which search measures Euclidean distances."""
        return codes if self.metric is None else (codes @ self.metric).astype(np.float32)

    def truncate(self, size: int) -> Code:
        """Return a projection's first `size` dimensions."""
        assert self.matrix is not None
        return replace(self, size=min(size, self.size), head_size=min(size, self.head_size), matrix=self.matrix[:size])

    def blend_with(self, directions: Floats, rows: Floats) -> Code:
        """Average each axis that a head reads with its least-squares estimate from `directions` (axes, features).

        Both are evaluated on `rows`. Requires a projection.
        """
        assert self.matrix is not None
        centred, axes = rows - rows.mean(axis=0), self.matrix[: self.head_size]
        loadings = np.linalg.lstsq(centred @ directions.T, centred @ axes.T)[0]
        blended = (axes + loadings.T @ directions) / 2
        return replace(self, matrix=np.concatenate([blended, self.matrix[self.head_size :]], dtype=np.float32))

    def with_trailing_axes(self, directions: Floats, rows: Floats) -> Code:
        """Replace a projection's last axes, which no linear head reads, by `directions` (axes, features).

        They are scaled to a standard deviation of 1 among `rows`. Any other code is returned unchanged.
        """
        count = min(len(directions), self.size - self.head_size)
        if self.matrix is None or not count:
            return self
        stds = (rows @ directions[:count].T).std(axis=0)
        axes = directions[:count] / np.where(stds > 0, stds, 1)[:, None]
        return replace(self, matrix=np.concatenate([self.matrix[:-count], axes], dtype=np.float32))

    def to_arrays(self) -> ArrayDict:
        """Serialise the code under the keys of the model file format."""
        values = {
            "size": self.size,
            "axes": self.head_size,
            "support": self.support,
            "centre": self.mean,
            "matrix": self.matrix,
            "metric": self.metric,
        }
        return {key: np.asarray(value) for key, value in values.items() if value is not None}

    @classmethod
    def from_arrays(cls, arrays: ArrayDict) -> Code:
        """Invert `to_arrays`."""
        return cls(
            size=arrays["size"].item(),
            head_size=arrays["axes"].item(),
            support=arrays.get("support"),
            mean=arrays.get("centre"),
            matrix=arrays.get("matrix"),
            metric=arrays.get("metric"),
        )
