"""Runs inside rxe-vm.sh: `phases_in_guest.py CASE...` writes each case's problems to a file."""

import json
import os
import sys
from pathlib import Path

from phase_cases import cases, config_for, run_cases

from elastic_comm.tools.chaos.options import Options
from elastic_comm.tools.chaos.schedule import Fault

RDMA = [case for case in cases("rdma", [Fault.KILL, Fault.FREEZE]) if case.twist != "initial"]
RESULTS = "problems.json"

if __name__ == "__main__":
    os.environ["ELASTIC_COMM_IB_HCA"] = "rxe_a0"
    # The emulator is slow.
    options = Options(
        workers=3, step_seconds=0.5, message_bytes=16 << 10, state_bytes=64 << 10, patience=180
    )
    chosen = [case for case in RDMA if str(case) in sys.argv[1:]]
    problems = run_cases(chosen, jobs=1, config=config_for(heartbeat_timeout=8), options=options)
    Path(RESULTS).write_text(json.dumps({str(case): found for case, found in problems.items()}))
