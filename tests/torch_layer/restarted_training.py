"""A script for the launcher: KIND FAULT [CHECKPOINT_DIR]. It ends by printing its weights."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

from elastic_comm.torch import Elastic, Replicas

kind, fault, *rest = sys.argv[1:]
assert not (fault == "kill and typo" and Path("struck-0").exists()), "the script was edited"
options = {"checkpoint_dir": rest[0]} if rest else {}
torch.manual_seed(0)
data = torch.arange(24 * 6.0, dtype=torch.float64)[:, None]
layers = torch.nn.Linear(1, 3), torch.nn.Dropout(0.2), torch.nn.Linear(3, 1)
model = torch.nn.Sequential(*layers).double()
if kind == "replicas":
    trainer = Replicas(fsdp=2, device="cpu")
    fully_shard(model, mesh=trainer.mesh)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
state = {} if fault == "unlisted" else {"scheduler": scheduler}
second = torch.optim.SGD(layers[0].parameters(), lr=1e-3, momentum=0.9)
scaler = torch.amp.GradScaler("cpu")
if kind == "replicas":
    loops = [trainer.steps(model, optimizer, data, 6, 2, 2, shuffle=False, state=state, **options)]
else:
    trainer = Elastic(model, optimizer, state, **options)
    loops = [trainer.steps(data, 6, 2, shuffle=False) for _ in range(2)]


def strike_once():
    """Each of the two workers, as often as the script is started."""
    mark = Path(f"struck-{trainer.comm.local_rank}")
    if not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


with trainer:
    for number, loop in enumerate(loops):
        for step in loop:
            done = 24 * number + step.index
            with step:
                for x in step.batches():
                    if fault == "sample" and 62 in x:
                        raise ValueError("a damaged image")
                    step.backward(model(x / 100).square().mean())
            if step.committed:
                optimizer.step()
                if fault == "unlisted optimizer":
                    second.step()
                if fault == "unlisted scaler":
                    scaler.scale(torch.ones(()))
                if done == 40 and (
                    fault in ("kill", "kill and typo")
                    or "unlisted" in fault
                    or fault == f"kill {trainer.comm.rank}"
                ):
                    strike_once()
                scheduler.step()
                print("step", done)
        loss = trainer.evaluate(lambda x: model(x / 100).square().mean(), data, 16)
    print(f"loss {loss:.12e}")
