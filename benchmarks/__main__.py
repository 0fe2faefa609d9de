"""Usage: python -m benchmarks DATA [NAME ...]

NAME is a module, or `module.name` for that module's function `bench_<name>`. Without a NAME, all benchmarks run.
"""

import inspect
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

MODULES = (
    "selection",
    "projection",
    "embedding",
    "reading",
    "cores",
    "artefacts",
    "archive",
    "scores",
    "pooling",
    "coverage",
    "scale",
    "kills",
    "gpu",
    "gpu_heads",
)
FUNCTION_PREFIX = "bench_"


def find_benchmarks(selector):
    """Yield the full name and the function of each benchmark that `selector`, a NAME, matches."""
    module_name, _, requested_name = selector.partition(".")
    for function_name, function in vars(import_module(f"benchmarks.{module_name}")).items():
        name = function_name.removeprefix(FUNCTION_PREFIX)
        is_benchmark = inspect.isfunction(function) and function_name.startswith(FUNCTION_PREFIX)
        if is_benchmark and requested_name in ("", name):
            yield f"{module_name}.{name}", function


def main():
    """Call each selected benchmark with the data directory and an empty temporary directory."""
    if len(sys.argv) < 2 or not Path(sys.argv[1], "tcga").is_dir():
        sys.exit(f"{__doc__}docs/benchmarks.md describes the layout of DATA. Modules: {', '.join(MODULES)}")
    data_directory = Path(sys.argv[1]).absolute()
    for selector in sys.argv[2:] or MODULES:
        for name, function in find_benchmarks(selector):
            print(f"\n{name}", flush=True)
            with TemporaryDirectory(prefix="evoslide-bench-") as work_directory:
                function(data_directory, Path(work_directory))


if __name__ == "__main__":
    main()
