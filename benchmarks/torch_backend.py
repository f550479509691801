"""What the `"elastic"` backend costs a PyTorch program on a GPU, with default options.

`layer` times a layer with and without an all-reduce of its output, beside NCCL, in a group of one
rank. That shows the cost of a call and not of its bytes. `mesh` times an axis of a 2 x 2 mesh,
beside the ordered children of `split`. Rank r takes GPU r modulo the number of GPUs.
"""

import argparse
import functools
import gc
import os
import statistics
import tempfile
import time

import numpy as np
from gpu_peers import in_processes, name_the_gpus, processes, run_parts, show, spread

ROUNDS = 9
# Short rounds, so that a change in the speed of the host meets all calls alike.
LAYER_ROUNDS, LAYERS = 31, {"small": 30, "large": 12}
MARGIN_MICROSECONDS = 10
# Rows and width. The first layer waits for the host, and the second for the GPU.
SHAPES = {"small": (64, 1024), "large": (4096, 4096)}
REDUCED_ELEMENTS = 1 << 14  # Of the output. They are few, so that their bytes cost little.
MESH_SIZES = {"1 KiB": 1 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
MESH_RATIO_MAX = 1.05


def start(backend, folder, rank, size):
    import torch
    import torch.distributed as dist

    import elastic_comm.torch  # noqa: F401 - For a checkout, which has no entry point.

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)


def seconds_of(call, count):
    import torch

    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def time_layers(rank, folder):
    """By shape, the layer's times alone, and what each kind of call adds with each backend."""
    import torch
    import torch.distributed as dist
    import torch.distributed._functional_collectives as functional

    start("elastic", folder, rank, 1)
    groups = {"elastic": dist.group.WORLD, "nccl": dist.new_group(backend="nccl")}
    kinds = {
        "eager": lambda y, group: dist.all_reduce(y, group=group) or y,
        "async_op": lambda y, group: dist.all_reduce(y, group=group, async_op=True).wait() and y,
        "functional": lambda y, group: functional.all_reduce(y, "sum", group),
    }

    def layer(x, weight, reduce=lambda y, _: y, group=None):
        y = torch.nn.functional.gelu(x @ weight)[: REDUCED_ELEMENTS // len(weight)]
        return reduce(y, group) + 1

    found = {}
    for label, (rows, width) in SHAPES.items():
        x, weight = (torch.randn(n, width, device="cuda").bfloat16() for n in (rows, width))
        alone = functools.partial(layer, x, weight)
        calls = {None: alone} | {
            (kind, name): functools.partial(alone, reduce, group)
            for kind, reduce in kinds.items()
            for name, group in groups.items()
        }
        assert all(torch.equal(call(), alone()) for call in calls.values())
        gc.freeze()  # A full collection of PyTorch's modules would fall to one call.
        rounds = [
            [seconds_of(call, LAYERS[label]) for call in calls.values()]
            for _ in range(LAYER_ROUNDS + 1)
        ]
        bare, *others = np.transpose(rounds[1:])  # The first warms up.
        found[label] = bare, dict(zip(list(calls)[1:], np.array(others) - bare, strict=True))
    dist.destroy_process_group()
    return found


def layers(_):
    with tempfile.TemporaryDirectory() as folder:
        found = in_processes(1, time_layers, folder)
    is_met = True
    for label, (bare, added) in found.items():
        print(f"\nWhat an all-reduce adds to a {label} layer of {spread(bare, 1e-6)} us, in us")
        show("call", "", "elastic", "nccl")
        for kind in dict.fromkeys(kind for kind, _ in added):
            ours, theirs = added[kind, "elastic"], added[kind, "nccl"]
            show(kind, "", spread(ours, 1e-6), spread(theirs, 1e-6))
            is_met &= 1e6 * statistics.median(ours - theirs) <= MARGIN_MICROSECONDS
    return is_met


def time_axes(rank, folder):
    """By size, the slowest rank's times for a call on each axis in turn: the mesh's, `split`'s."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    start("elastic", folder, rank, 4)
    mesh, comm = init_device_mesh("cuda", (2, 2)), dist.group.WORLD.world.comm
    sides = (
        [functools.partial(dist.all_reduce, group=mesh.get_group(axis)) for axis in (0, 1)],
        [comm.split(color, ordered=True).all_reduce for color in (rank % 2, rank // 2)],
    )

    def one_round(axes, nbytes):
        x = torch.full((nbytes // 4,), float(rank), device="cuda")
        dist.barrier()
        seconds = seconds_of(lambda: [all_reduce(x) for all_reduce in axes], 4) / len(axes)
        assert (x == 6 * 4**3).all()
        return comm.all_reduce(np.array([seconds]), op="max")[0]

    found = {}
    for label, nbytes in MESH_SIZES.items():
        rounds = [[one_round(axes, nbytes) for axes in sides] for _ in range(ROUNDS + 1)]
        found[label] = np.transpose(rounds[1:])
    dist.destroy_process_group()
    return found


def axes(_):
    with tempfile.TemporaryDirectory() as folder:
        found = in_processes(4, time_axes, folder)
    print("\nAn all-reduce along an axis of 2 x 2 processes, in ms")
    show("size", "", "DeviceMesh", "ordered children")
    for label, sides in found.items():
        show(label, "", *(spread(times, 1e-3) for times in sides))
    return all(np.median(ours / theirs) <= MESH_RATIO_MAX for ours, theirs in found.values())


PARTS = {"layer": layers, "mesh": axes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    name_the_gpus()
    processes.set_forkserver_preload(["cupy", "torch", "torch.distributed._functional_collectives"])
    run_parts(PARTS, options.parts, options)


if __name__ == "__main__":
    main()
