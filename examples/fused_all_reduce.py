"""A tensor-parallel layer whose all-reduce happens inside its own kernel.

Each rank holds some columns of W, and a layer computes x + W x. Done the usual way, that is a
product, an all-reduce and an addition. Fused, a block writes its rows of the product straight into
every rank's window, meets the same block of the other ranks, and adds up. This times both.

    python examples/fused_all_reduce.py [--ranks 4]
"""

import argparse
import concurrent.futures
import os
import statistics
import sys

import cupy
import numpy as np

import elastic_comm as ec
from elastic_comm.cuda import header

WIDTH, LAYERS, ROUNDS = 1024, 32, 7
BLOCKS, THREADS = 32, 512

SOURCE = r"""
constexpr int kRows = WIDTH / BLOCKS;  // Of one block.

__device__ void multiply(const float* w, const float* x, int columns, float* products) {
  __shared__ float parts[THREADS];
  constexpr int kTeam = THREADS / kRows;
  const float* row = w + (blockIdx.x * kRows + threadIdx.x / kTeam) * columns;
  float sum = 0;
#pragma unroll 8
  for (int column = threadIdx.x % kTeam; column < columns; column += kTeam) {
    sum += row[column] * x[column];
  }
  parts[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x < kRows) {
    sum = 0;
    for (int k = 0; k < kTeam; ++k) sum += parts[threadIdx.x * kTeam + k];
    products[threadIdx.x] = sum;
  }
}

extern "C" __global__ void product(const float* w, const float* x, int columns, float* y) {
  multiply(w, x, columns, y + blockIdx.x * kRows);
}

// Layers use the window's two halves in turn, since a peer may be one layer ahead.
extern "C" __global__ void layer(elastic::Window window, int half, const float* w, const float* x,
                                 int first, int columns, float* y) {
  __shared__ float products[kRows];
  multiply(w, x + first, columns, products);
  const int row = blockIdx.x * kRows + threadIdx.x, size = window.size();
  if (threadIdx.x < kRows) {
    for (int rank = 0; rank < size; ++rank) {
      float* mine = window.array<float>(rank) + (half * size + window.rank()) * WIDTH;
      mine[row] = products[threadIdx.x];
    }
  }
  if (!window.barrier(blockIdx.x) || threadIdx.x >= kRows) return;
  const float* arrived = window.array<float>(window.rank()) + half * size * WIDTH + row;
  float sum = arrived[0];
  for (int rank = 1; rank < size; ++rank) sum += arrived[rank * WIDTH];
  y[row] = x[row] + sum;
}
"""


def problem():
    random = np.random.default_rng(0)
    w = random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH
    return w, random.standard_normal(WIDTH, np.float32)


def run_rank(comm, gpu):
    """For each variant, the result and the seconds that a layer takes."""
    cupy.cuda.Device(gpu).use()
    sizes = f"#define WIDTH {WIDTH}\n#define BLOCKS {BLOCKS}\n#define THREADS {THREADS}\n"
    module = cupy.RawModule(code=header() + sizes + SOURCE, options=("--std=c++17",))
    product, layer = module.get_function("product"), module.get_function("layer")
    first, end = (WIDTH * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    whole, start = problem()
    with comm, cupy.cuda.Stream(non_blocking=True) as stream:
        w, columns = cupy.asarray(whole[:, first:end].copy()), np.int32(end - first)
        x, partial = cupy.zeros((2, WIDTH), np.float32), cupy.zeros(WIDTH, np.float32)
        cupy.add(x[0], partial, out=x[1])  # Loads its kernel before any rank waits in one.
        window = comm.window((2, comm.size, WIDTH), np.float32)

        def separate(half):
            product((BLOCKS,), (THREADS,), (w, x[half, first:end], columns, partial))
            cupy.add(x[half], comm.all_reduce(partial), out=x[1 - half])

        def fused(half):
            arguments = window.handle, np.int32(half), w, x[half], np.int32(first), columns
            layer((BLOCKS,), (THREADS,), (*arguments, x[1 - half]))

        graphs = {variant.__name__: capture(stream, variant) for variant in (separate, fused)}
        results, times = {}, {name: [] for name in graphs}
        for _ in range(ROUNDS):
            for name, graph in graphs.items():
                x[0].set(start)
                comm.barrier()
                times[name].append(time_second_replay(stream, graph) / LAYERS)
                results[name] = x[0].get()
        if error := comm.async_error():
            raise error
        comm.barrier()
    return results, times


def capture(stream, variant):
    stream.begin_capture()
    for index in range(LAYERS):
        variant(index % 2)
    graph = stream.end_capture()
    graph.upload(stream)
    return graph


def time_second_replay(stream, graph):
    """The first lines the ranks up."""
    events = []
    for _ in range(2):
        graph.launch(stream)
        events.append(stream.record(cupy.cuda.Event()))
    stream.synchronize()
    return cupy.cuda.get_elapsed_time(*events) / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, choices=range(1, 9), default=4)
    size = parser.parse_args().ranks
    # Before CUDA starts, so that ranks on one GPU get a hardware queue each.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    gpus = [rank % cupy.cuda.runtime.getDeviceCount() for rank in range(size)]
    with concurrent.futures.ThreadPoolExecutor(size) as threads:
        ranks = list(threads.map(run_rank, ec.init_all(gpus, timeout=10), gpus))
    w, expected = (array.astype(np.float64) for array in problem())
    for _ in range(2 * LAYERS):
        expected += w @ expected
    medians = {}
    for name in ("separate", "fused"):
        if not all(np.allclose(results[name], expected, atol=1e-3) for results, _ in ranks):
            sys.exit(f"the {name} result is wrong")
        slowest = np.max([times[name] for _, times in ranks], axis=0) * 1e6
        medians[name] = statistics.median(slowest)
        print(f"{name}: {medians[name]:.1f} us a layer ({slowest.min():.1f}-{slowest.max():.1f})")
    print(f"fused is {medians['separate'] / medians['fused']:.2f} times as fast")


if __name__ == "__main__":
    main()
