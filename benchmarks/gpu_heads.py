"""Training time of each neural head on CUDA and on one CPU core. Needs no data: python -m benchmarks.gpu_heads"""

import time
from dataclasses import replace

import numpy as np
import torch

from evoslide.heads.head import HEADS, Head
from evoslide.heads.inputs import HeadConfig, HeadTrainingData, TileCodes
from evoslide.tasks.classification import Classification

CODE_SIZE = 16
TRAIN_BAG_COUNT = 8  # so few that an epoch has the minimum number of steps at every batch size
STEPS_PER_EPOCH = 8
DEFAULT_BATCH_SIZE = HeadConfig().batch_size

# (mean tile count, batch size on the CPU, epochs). A CPU core runs large bags one at a time, so its time for each bag
# does not depend on the batch size, and a batch of 1 keeps the benchmark short.
WORKLOADS = ((50, DEFAULT_BATCH_SIZE, 3), (10_000, 1, 1))


def make_training_data(mean_tile_count):
    """Return random bags whose lengths are within 20 % of `mean_tile_count`. The last one is for validation."""
    rng = np.random.default_rng(0)
    lengths = (mean_tile_count * np.linspace(0.8, 1.2, TRAIN_BAG_COUNT + 1)).astype(int)
    bags = [
        TileCodes(rng.standard_normal((length, CODE_SIZE), np.float32), rng.random((length, 2)))
        for length in rng.permutation(lengths)
    ]
    case_indices = np.arange(len(bags))
    return HeadTrainingData(
        codes=np.empty(0),
        targets=case_indices % 2,
        task=Classification("label", ("a", "b")),
        read_tiles=bags.__getitem__,
        validation_mask=case_indices >= TRAIN_BAG_COUNT,
    )


def measure_milliseconds_per_bag(name, data, device, batch_size, epoch_count):
    """Return the time of a whole fit, including validation, divided by the number of bags in its training steps."""
    config = HeadConfig(name, batch_size=batch_size, patience=epoch_count, max_epochs=epoch_count)
    start = time.perf_counter()
    Head.fit(replace(data, config=config, device=device))
    return 1000 * (time.perf_counter() - start) / (epoch_count * STEPS_PER_EPOCH * batch_size)


def bench_heads(data, scratch):
    """Print each head's training time for each bag, on small and on large bags."""
    if not torch.cuda.is_available():
        print("  skipped: no GPU")
        return
    print(f"  {torch.cuda.get_device_name()}, torch {torch.__version__}; milliseconds for each training bag")
    print(f"  {'head':10}{'tiles':>8}{'CPU core':>12}{'CUDA':>12}{'speed-up':>10}")
    names = [name for name, spec in HEADS.items() if spec.reads_tiles]
    for tile_count, cpu_batch_size, epoch_count in WORKLOADS:
        training_data = make_training_data(tile_count)
        for name in names:
            # The first fit loads kernels, grows the memory pools and caches the tile graphs.
            measure_milliseconds_per_bag(name, training_data, "cuda", DEFAULT_BATCH_SIZE, 1)
            cuda_time = measure_milliseconds_per_bag(name, training_data, "cuda", DEFAULT_BATCH_SIZE, epoch_count)
            cpu_time = measure_milliseconds_per_bag(name, training_data, "cpu", cpu_batch_size, epoch_count)
            print(
                f"  {name:10}{tile_count:8,}{cpu_time:12.3f}{cuda_time:12.3f}{cpu_time / cuda_time:10.1f}", flush=True
            )


if __name__ == "__main__":
    bench_heads(None, None)
