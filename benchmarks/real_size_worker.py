"""The training scripts of real_size.py. Each prints a line of JSON for every step that it applies.

On a GPU the model is a Llama of 1.1B parameters in fp32, with fused AdamW and bf16 autocast:
13.2 GB of state. On the CPU it has as many tensors, and about 100 MB.
"""

import argparse
import contextlib
import itertools
import json
import logging
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

from elastic_comm.torch import Elastic, Replicas

WORKERS, BATCH, MICRO_BATCH = 3, 12, 2
FOREVER = 10**9

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("script", choices=("elastic", "replicas", "ddp", "torchrun"))
parser.add_argument("--device", default="cuda")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--checkpoint-dir")
parser.add_argument("--checkpoint-steps", type=int)
options = parser.parse_args()
on_gpu, checked = options.device == "cuda", set()


def report(event, **fields):
    place = int(os.environ["LOCAL_RANK"])
    line = {"event": event, "time": time.monotonic(), "pid": os.getpid(), "place": place, **fields}
    os.write(1, b"EVENT " + json.dumps(line).encode() + b"\n")


class LogAsEvents(logging.Handler):
    def emit(self, record):
        report("log", text=record.getMessage())


def report_step(index, size, optimizer, comm=None, **times):
    # AdamW's own count shows that no update was lost or applied twice. Reading it waits for the
    # GPU, which a script need not do, so it is read only in the first step of each group.
    if (generation := comm and comm.generation) not in checked:
        assert next(iter(optimizer.state.values()))["step"].item() == index + 1
        checked.add(generation)
    free, total = torch.cuda.mem_get_info() if on_gpu and index == 5 else (0, 0)
    snapshots = snapshots_taken(comm)
    report("step", index=index, size=size, used=total - free, snapshots=snapshots, **times)


def snapshots_taken(comm):
    writer = comm and comm._worker.snapshots._writer
    return writer.written if writer else 0


def build():
    torch.manual_seed(0)
    width, inner, layers, words, length = (
        (2048, 5632, 22, 32000, 512) if on_gpu else (256, 256, 22, 256, 8)
    )
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        use_cache=False,
    )
    data = torch.randint(words, (100 * BATCH, length))
    with torch.device(options.device):
        model = LlamaForCausalLM(config)
    if options.compile:
        for layer in model.model.layers:
            layer.compile()
    return model, data


def shard(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def loss_of(model, tokens):
    tokens = tokens.to(options.device)
    with torch.autocast(options.device, torch.bfloat16, enabled=on_gpu):
        return model(input_ids=tokens, labels=tokens).loss


def train(steps, model, optimizer, comm):
    for step in steps:
        began = time.monotonic()
        with step:
            for tokens in step.batches():
                step.backward(loss_of(model, tokens))
        committed = time.monotonic()
        if step.committed:
            optimizer.step()
            report_step(step.index, comm.size, optimizer, comm, began=began, committed=committed)
        else:
            report("rehearsed" if step.rehearsal else "discarded")


def elastic():
    model, data = build()
    optimizer = optimizer_for(model)
    saving = {"checkpoint_dir": options.checkpoint_dir, "keep_checkpoints": 1}
    report("built")
    with Elastic(model, optimizer, checkpoint_steps=options.checkpoint_steps, **saving) as job:
        report("connected")
        train(job.steps(data, BATCH, MICRO_BATCH, max_steps=FOREVER), model, optimizer, job.comm)


def replicas():
    with Replicas(fsdp=WORKERS, device=options.device) as job:
        report("connected")
        model, data = build()
        shard(model, job.mesh)
        optimizer = optimizer_for(model)
        report("built")
        steps = job.steps(model, optimizer, data, BATCH, MICRO_BATCH, max_steps=FOREVER)
        train(steps, model, optimizer, job.comm)


def own_micro_batches(data, index):
    batch = data[index % 100 * BATCH :][:BATCH]
    return batch.split(MICRO_BATCH)[dist.get_rank() :: WORKERS]


def ddp():
    """One rank's share of the job. Its memory does not depend on the number of ranks."""
    dist.init_process_group("nccl" if on_gpu else "gloo")
    model, data = build()
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = optimizer_for(model)
    for index in itertools.count():
        batches = own_micro_batches(data, index)
        for tokens in batches:
            with contextlib.nullcontext() if tokens is batches[-1] else model.no_sync():
                (loss_of(model, tokens) / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)  # Keeps the views, so no gradient is held twice.
        report_step(index, 1, optimizer)


def torchrun():
    """FSDP2 with `async_save`, over the same kernels: NCCL 2.28 lets no ranks share a GPU."""
    # torchrun keeps its store across restarts, with the addresses of the ranks that have died.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("elastic", store=store, rank=rank, world_size=size)
    saving_group = dist.new_group(backend="gloo")
    model, data = build()
    shard(model, init_device_mesh(options.device, (WORKERS,)))
    optimizer, root = optimizer_for(model), Path(options.checkpoint_dir)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    start = max((int(each.parent.name) for each in root.glob("*/.metadata")), default=0)
    if start:
        dcp.load(loaded := state(), checkpoint_id=root / str(start), process_group=saving_group)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    saving = None
    for index in itertools.count(start):
        batches = own_micro_batches(data, index)
        for tokens in batches:
            (loss_of(model, tokens) / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        report_step(index, WORKERS, optimizer)
        if (index + 1) % options.checkpoint_steps == 0 and (saving is None or saving.done()):
            path = root / str(index + 1)
            saving = dcp.async_save(state(), checkpoint_id=path, process_group=saving_group)


logging.getLogger("elastic_comm").addHandler(LogAsEvents())
logging.getLogger("elastic_comm").setLevel(logging.INFO)
report("imported")
{"elastic": elastic, "replicas": replicas, "ddp": ddp, "torchrun": torchrun}[options.script]()
