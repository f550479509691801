"""recovery_worker.py's `train` and `commit` on torchft: `SCRIPT TIMEOUT ROLE TRIALS`."""

import json
import logging
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft

COMPUTE_SECONDS = 0.02
STATE_BYTES = 1_000_000
STEPS_A_TRIAL = 25
WORKERS = 3

timeout, role, trials = timedelta(seconds=float(sys.argv[1])), sys.argv[2], int(sys.argv[3])
logging.disable(logging.CRITICAL)  # It logs a traceback for each step that fails.
state, gradient = torch.zeros(STATE_BYTES // 4), torch.empty(STATE_BYTES // 4)
store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
group = torchft.ProcessGroupGloo(timeout=timeout)
manager = torchft.Manager(
    pg=group,
    load_state_dict=lambda saved: state.copy_(saved["state"]),
    state_dict=lambda: {"state": state},
    min_replica_size=1,
    rank=0,
    world_size=1,
    store_addr="localhost",
    store_port=store.port,
    replica_id=f"replica{os.environ['ELASTIC_COMM_LOCAL_RANK']}",
    heartbeat_interval=min(timedelta(milliseconds=100), timeout / 5),
)


def emit(**fields):
    sys.stdout.write(json.dumps(fields) + "\n")


def compute():
    time.sleep(COMPUTE_SECONDS)
    gradient.fill_(1)


def elastic_step():
    manager.start_quorum()
    compute()
    manager.allreduce(gradient, reduce_op=dist.ReduceOp.SUM).wait()
    if committed := manager.should_commit():
        state.add_(gradient)
    return committed


def plain_step():
    compute()
    group.allreduce([gradient], dist.AllreduceOptions()).wait()
    state.add_(gradient)


def seconds_for(step):
    step()
    start = time.monotonic()
    for _ in range(STEPS_A_TRIAL):
        step()
    return time.monotonic() - start


if role == "train":
    while True:
        if elastic_step():
            emit(time=time.monotonic(), size=manager.num_participants())
else:
    while not (elastic_step() and gradient[0] == WORKERS):
        pass
    for _ in range(trials):
        cost = seconds_for(elastic_step) / seconds_for(plain_step) - 1
        if manager.participating_rank() == 0:
            emit(cost=cost)
    manager.shutdown()
