"""A worker of `elastic-comm bench -n N`. It takes a sweep, and rank 0 prints rows, as JSON."""

import json
import sys

from elastic_comm.errors import CommError, ConfigError, JobEnded
from elastic_comm.tools.bench.sweep import Bench, Sweep, join


def main() -> None:
    sweep = Sweep(**json.loads(sys.argv[1]))
    try:
        with join(sweep) as comm:
            for row in Bench(comm, sweep).rows():
                if comm.rank == 0:
                    print(json.dumps(row), flush=True)
    except (CommError, ConfigError, JobEnded, MemoryError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
