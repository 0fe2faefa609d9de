"""Evolutionary searches and their fitness functions, as Numba kernels on plain arrays.

`subset_search` runs the selection paper's Algorithm 1, whose loop is in `subset_generations`.
`matrix_search` runs OKEN's Algorithm 1, whose loop is in `matrix_generations`.

Numba's disk cache does not detect a change to a kernel that is called from another file. After editing a
kernel, delete this package's `__pycache__`.
"""
