"""Worker processes that outlive a test, since a CUDA context takes a second to make."""

import concurrent.futures
import faulthandler
import gc
import logging
import logging.handlers
import multiprocessing
import operator
import os
import signal
import threading
import time
import traceback
import uuid
from unittest import mock

import numpy as np
import psutil

import elastic_comm as ec
from elastic_comm.core.calls import Collective, Reduction, code_of
from elastic_comm.dispatch import backends

RESULT_SECONDS = 90
# Well within the above, so that a hang fails as a Timeout that names a rank.
CALL_SECONDS = 30
STREAM_SECONDS = 10

_ENVIRONMENT = dict(os.environ)  # From before any test has run.
_processes = multiprocessing.get_context("forkserver")


def _serve(connection, environment, has_many_ranks):
    # The fork server has the environment of whichever test happened to start it.
    os.environ.clear()
    os.environ.update(environment)
    if has_many_ranks:
        # By the time that a test calls init_all, the context exists. Others do without this, since
        # such a context is slow to make, and meanwhile holds up the driver in all processes.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    faulthandler.register(signal.SIGUSR1)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            with mock.patch.dict(os.environ):
                connection.send((True, function(*arguments)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


def as_member(settings, function, *arguments):
    with ec.init(device=0, config=settings) as comm:
        return function(comm, *arguments)


class Worker:
    def __init__(self, has_many_ranks=False):
        self.has_many_ranks = has_many_ranks
        self._connection, theirs = _processes.Pipe()
        arguments = theirs, _ENVIRONMENT, has_many_ranks
        self.process = _processes.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()
        self.busy = False

    def start(self, function, *arguments):
        self.busy, self._deadline = True, time.monotonic() + RESULT_SECONDS
        self._connection.send((function, arguments))
        return self

    def has_ended(self):
        return self._connection.poll()

    def result(self):
        if not self._connection.poll(max(self._deadline - time.monotonic(), 1)):
            os.kill(self.process.pid, signal.SIGUSR1)
            time.sleep(0.2)
            raise AssertionError("a worker hangs; its stacks are on stderr")
        succeeded, value = self._connection.recv()
        assert succeeded, value
        self.busy = False
        return value

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def end(self):
        self.process.kill()
        self.process.join()
        self._connection.close()


class Pool:
    def __init__(self, controller):
        self._controller = controller
        self._workers = []
        # Not elastic_comm: the server would find the checkout before an installed package.
        _processes.set_forkserver_preload(["cupy", "torch", "pytest"])

    def idle(self, has_many_ranks=False):
        fitting = (worker for worker in self._workers if worker.has_many_ranks == has_many_ranks)
        worker = next((worker for worker in fitting if not worker.busy), None)
        if worker is None:
            self._workers.append(worker := Worker(has_many_ranks))
        return worker

    def job(self, size, **settings):
        defaults = {"timeout": CALL_SECONDS, "metrics_port": "off", "controller": self._controller}
        return {**defaults, "job": uuid.uuid4().hex, "size": size, **settings}

    def join(self, job, local_rank, function, *arguments):
        """Starts `function(comm, *arguments)` in one member."""
        return self.idle().start(as_member, {**job, "local_rank": local_rank}, function, *arguments)

    def start(self, job, function, *arguments):
        return [self.join(job, rank, function, *arguments) for rank in range(job["size"])]

    def run(self, size, function, *arguments, **settings):
        """The results of a whole group, by rank."""
        return results(self.start(self.job(size, **settings), function, *arguments))

    def alone(self, function, *arguments):
        """In a worker that is fit for `init_all`."""
        return self.idle(has_many_ranks=True).start(function, *arguments).result()

    def end(self, *, only_busy=False):
        for worker in [worker for worker in self._workers if worker.busy or not only_busy]:
            self._workers.remove(worker)
            worker.end()


def results(workers):
    """Shows every worker's failure, since the first is often only a consequence."""
    values, failures = [], []
    for index, worker in enumerate(workers):
        try:
            values.append(worker.result())
        except (AssertionError, EOFError) as failure:
            failures.append(f"worker {index}: {failure!s}")
    assert not failures, "\n".join(failures)
    return values


class InStep:
    """A communicator whose calls the threads of one process make together.

    Otherwise one thread might load a kernel, which waits for the whole GPU, while another's kernel
    waits for that thread. The streams still run at their own pace.
    """

    def __init__(self, comm, barrier):
        self._comm, self._barrier = comm, barrier

    def __getattr__(self, name):
        found = getattr(self._comm, name)
        if name.upper() not in Collective.__members__:
            return found

        def call(*arguments, **keywords):
            self._barrier.wait()
            result = found(*arguments, **keywords)
            self._barrier.wait()
            return result

        return call


def as_streams(size, function, *arguments):
    """Runs `function(comm, ...)` with a thread and a stream for each rank. Settings come last."""
    import cupy

    from elastic_comm.cuda.device import variants

    def run(comm):
        cupy.cuda.Device(0).use()
        with comm, cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.empty(256 << 20, cupy.uint8)  # The pool keeps it, and serves the calls from it.
            try:
                function(InStep(comm, barrier), *arguments[:-1])
            except BaseException:
                barrier.abort()
                raise
            stream.synchronize()
            barrier.wait()

    keep_stream_busy(0)
    for dtype in ("f2", "i4", "i8"):
        variants.load(0, variants.REDUCE[code_of(np.dtype(dtype))][Reduction.SUM])
    barrier = threading.Barrier(size, timeout=CALL_SECONDS)
    comms = ec.init_all([0] * size, timeout=STREAM_SECONDS, config=arguments[-1])
    with concurrent.futures.ThreadPoolExecutor(size) as threads:
        failures = [future.exception() for future in [threads.submit(run, c) for c in comms]]
    cupy.get_default_memory_pool().free_all_blocks()
    if any(failures):
        raise BaseExceptionGroup("some ranks failed", [failure for failure in failures if failure])


def keep_stream_busy(seconds):
    """On CuPy's current stream, as a model's own kernels would."""
    import cupy

    source = r"""
    extern "C" __global__ void keep_busy(long long nanoseconds) {
      long long start, now;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
      do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < nanoseconds);
    }"""
    cupy.RawKernel(source, "keep_busy")((1,), (1,), (np.int64(seconds * 1e9),))


def warnings_during(function, *arguments):
    logger, kept = logging.getLogger("elastic_comm.cuda"), logging.handlers.BufferingHandler(100)
    logger.addHandler(kept)
    try:
        function(*arguments)
    finally:
        logger.removeHandler(kept)
    return [record.getMessage() for record in kept.buffer]


def free_bytes():
    import cupy

    return cupy.cuda.runtime.memGetInfo()[0]


def descriptors():
    gc.collect()
    return psutil.Process().num_fds()


def assert_flat(usage):
    """Rows of free bytes and counts, after a warm-up. What earlier tests left may still go."""
    _, first, *later = usage
    for row in later:
        assert row[0] >= first[0] and all(map(operator.le, row[1:], first[1:])), usage


def intranode_of(comm):
    return comm._dispatcher.backends.find(backends.intranode)


def never_through_the_host(comm):
    refusal = AssertionError("a GPU array went through the host")
    return mock.patch.object(comm._dispatcher.backends.gpu.staging, "_copy", side_effect=refusal)
