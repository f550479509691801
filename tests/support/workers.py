"""Runs test functions in real worker processes.

    job = Job(controller.address, size=3)
    results = job.run(3, function, argument)      # Each calls function(comm, argument).

The function must stand at the top level of its module. It can talk to the test with `tell` and
`hear`, and wait for the other workers with `meet`. The n-th worker that a job starts has local rank
n, so the initial members' ranks are known.
"""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import uuid
from multiprocessing import forkserver
from pathlib import Path

WAIT_SECONDS = 240 if "SANITIZED_ENGINE" in os.environ else 60
# Settings for a test that is not about silence: a worker that only waits for a core stays.
LONG_TIMEOUTS = {"heartbeat_timeout": 20, "connect_timeout": 30}

# Workers fork from a process that has imported these, none of which starts a thread. Each worker
# imports its test's file again, so add what such files import and takes more than 20 ms.
PRELOADED = [
    *("elastic_comm.api.bootstrap", "elastic_comm.cli", "elastic_comm.controller.rpc.server"),
    *("elastic_comm.proto.control_pb2_grpc", "aetcd", "cryptography.x509", "grpc_health.v1.health"),
    *("hypothesis.strategies", "ml_dtypes", "numpy.ma", "numpy.random", "numpy.testing"),
    *("prometheus_client.parser", "psutil", "pytest", "rich.console", "trustme", "yaml"),
    *("multiprocessing.popen_forkserver", "encodings.idna"),
]
# Every optimizer imports torch._dynamo, which takes as long as torch.
PRELOADED_FOR_TORCH = [
    *("torch._dynamo", "torch.distributed.pipelining", "torch.distributed.tensor.parallel"),
    *(
        "elastic_comm.torch.backend.creation",
        "elastic_comm.torch.elastic.trainer",
        "elastic_comm.torch.replicas.trainer",
    ),
]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED)
_torch_server = forkserver.ForkServer()
_torch_server.set_forkserver_preload(PRELOADED + PRELOADED_FOR_TORCH)
_pipe = None
_arrivals_awaited = 0


def start_fork_server():
    if _context.get_start_method() == "forkserver":
        forkserver.ensure_running()


@contextlib.contextmanager
def torch_preloaded():
    """Workers that start in here have imported PyTorch, which takes seconds."""
    import pytest

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forkserver, "connect_to_new_process", _torch_server.connect_to_new_process)
        patch.setenv("OMP_NUM_THREADS", "1")
        # Asking whether there is a GPU would otherwise start CUDA, which does not survive a fork.
        patch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        yield


def tell(message=None):
    _pipe.send(("message", message))


def hear():
    # Long, since a worker may wait through all tests of a file. The test's own waits end first.
    assert _pipe.poll(20 * WAIT_SECONDS), "the test said nothing"
    return _pipe.recv()


def heard():
    """Whether `hear` would return at once."""
    return _pipe.poll()


def meet(count):
    """A barrier for `count` workers of the job, outside the library.

    That a call has returned on one rank does not mean that it has on the others. So a rank that is
    about to die or revoke meets them first, or its fault may fail their previous call.
    """
    global _arrivals_awaited
    _arrivals_awaited += count
    with open(os.environ["TEST_ARRIVALS"], "ab", buffering=0) as arrivals:
        arrivals.write(b".")
        until(lambda: os.fstat(arrivals.fileno()).st_size >= _arrivals_awaited, "the others")


def once_blocked(action):
    """Runs `action` on another thread, once the calling one has gone to sleep in the library."""
    caller, places = threading.current_thread(), [None]

    def blocked():
        time.sleep(0.03)
        stack = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[caller.ident])]
        modules = [frame.f_globals.get("__name__", "") for frame in stack]
        inside = any(module.startswith("elastic_comm.") for module in modules)
        stat = Path(f"/proc/self/task/{caller.native_id}/stat").read_text()
        asleep = stat.rpartition(")")[2].split()[0] == "S"
        places.append([frame.f_code for frame in stack] if inside and asleep else None)
        return places[-1] and places[-1] == places[-2]

    thread = threading.Thread(target=lambda: until(blocked, "a call to block") and action())
    thread.start()
    return thread


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def until(condition, what="the condition", seconds=WAIT_SECONDS):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def _main(pipe, environment, function, arguments, init):
    global _pipe
    _pipe = pipe
    gc.freeze()  # Or a full collection would copy the fork server's heap, page by page.
    os.environ.clear()
    os.environ.update(environment)
    import elastic_comm as ec

    try:
        if init is None:
            result = function(*arguments)
        else:
            with ec.init(**init) as comm:
                result = function(comm, *arguments)
    except BaseException as error:
        error.add_note(f"in the worker:\n{traceback.format_exc()}")
        # pytest's own exceptions cannot be pickled.
        plain = isinstance(error, Exception | SystemExit | KeyboardInterrupt)
        pipe.send(("error", error if plain else AssertionError(traceback.format_exc())))
    else:
        pipe.send(("result", result))


class Worker:
    def __init__(self, environment, function, arguments, init):
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(
            target=_main, args=(theirs, environment, function, arguments, init)
        )
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def _next(self, wanted, seconds):
        while True:
            assert self._pipe.poll(seconds), f"worker {self.pid} gave no {wanted} in {seconds} s"
            try:
                kind, value = self._pipe.recv()
            except (EOFError, ConnectionError):
                raise AssertionError(f"worker {self.pid} ended with {self.exit_code()}") from None
            if kind == "error":
                raise value
            if kind == wanted:
                return value
            assert kind == "message", f"worker {self.pid} returned {value!r} too early"

    def hear(self, seconds=WAIT_SECONDS):
        return self._next("message", seconds)

    def tell(self, message=None):
        self._pipe.send(message)

    def result(self, seconds=WAIT_SECONDS):
        """What the function returned. Raises what it raised."""
        return self._next("result", seconds)

    def exit_code(self):
        self._process.join(WAIT_SECONDS)
        return self._process.exitcode

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join(WAIT_SECONDS)

    def freeze(self):
        from support.services import await_stop  # It imports pytest, which no worker needs.

        self.signal(signal.SIGSTOP)
        await_stop(self.pid)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def close(self):
        self.kill()
        self._pipe.close()


class Job:
    """`settings` become ELASTIC_COMM_* variables. Leaving the `with` block kills what is left."""

    def __init__(self, controller, **settings):
        self.name = settings.setdefault("job", f"test-{uuid.uuid4().hex[:8]}")
        self._settings = {"controller": controller, **settings}
        self._local_ranks = itertools.count()
        self._arrivals = os.fdopen(os.memfd_create("arrivals"), "rb")
        self.workers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.close()
        self._arrivals.close()

    def start(self, function, *arguments, init=True, **settings):
        """`init` holds arguments for `ec.init`; with False the function gets no communicator."""
        settings = {"local_rank": next(self._local_ranks), **self._settings, **settings}
        environment = os.environ | {
            f"ELASTIC_COMM_{name.upper()}": str(value)
            for name, value in settings.items()
            if value is not None
        }
        environment["TEST_ARRIVALS"] = f"/proc/{os.getpid()}/fd/{self._arrivals.fileno()}"
        init = {} if init is True else init or None
        self.workers.append(Worker(environment, function, arguments, init))
        return self.workers[-1]

    def start_all(self, size, function, *arguments, **settings):
        return [self.start(function, *arguments, size=size, **settings) for _ in range(size)]

    def run(self, size, function, *arguments, **settings):
        return results(self.start_all(size, function, *arguments, **settings))


def results(workers):
    """Where several fail, it raises the first error that is not merely the loss of a peer."""
    from elastic_comm import CommError

    values, losses = [], []
    for worker in workers:
        try:
            values.append(worker.result())
        except CommError as error:
            losses.append(error)
    if losses:
        raise losses[0]
    return values
