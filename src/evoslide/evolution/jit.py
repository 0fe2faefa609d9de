"""Decorators that compile kernels: single-threaded, without the GIL, and cached on disk."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np


def _compile[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    try:
        compiled = numba.njit(nogil=True, error_model="numpy", cache=True, **options)(function)
    except RuntimeError:  # no cache directory is writable, so every process compiles
        compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)
    return cast(Function, compiled)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` with strict floating-point semantics."""
    return _compile(function)


def fastmath_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` with reassociation and fused multiply-add enabled, so that its sums vectorise."""
    return _compile(function, fastmath={"reassoc", "contract", "nsz"})


@kernel
def draw_index(rng: np.random.Generator, count: int) -> int:
    """Draw a uniform integer in [0, count). `Generator.integers` takes seconds to compile."""
    return int(rng.random() * count)
