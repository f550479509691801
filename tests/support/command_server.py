"""Imports the command line once, and forks a process for each command that a test asks for.

A request comes on stdin, a socket, with five descriptors: the command's stdin, stdout and stderr,
its network namespace, and a pipe for its pid and then its exit status.
"""

import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys

from elastic_comm import cli

REQUEST_BYTES_MAX = 1 << 17
# What `run`, `controller` and `status` import. None of it starts a thread.
PRELOADED = ("controller.rpc.server", "launcher.supervisor", "tools.monitor.client")


def serve():
    """Returns only in a command's own process, with its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, _, _ = socket.recv_fds(requests, REQUEST_BYTES_MAX, 5)
            if not request:
                sys.exit()
            if os.fork() == 0:
                break
            close(descriptors)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *others, news = descriptors
    if pid := os.fork():
        close(others)
        try:
            os.write(news, b"%d\n" % pid)
            os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    return json.loads(request), descriptors


def close(descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def become(request, descriptors):
    *streams, network, _ = descriptors
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    elsewhere = os.fstat(network).st_ino != os.stat("/proc/self/ns/net").st_ino
    if elsewhere and ctypes.CDLL(None, use_errno=True).setns(network, 0):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
    close(descriptors)
    os.chdir(request["cwd"])
    set_on_import = {name: v for name, v in os.environ.items() if name.startswith("GRPC_")}
    os.environ.clear()
    os.environ.update(set_on_import | request["env"])
    sys.argv[:] = [cli.PROGRAM, *request["arguments"]]
    sys.stdout.reconfigure(line_buffering=sys.stdout.isatty())


if __name__ == "__main__":
    for name in (*PRELOADED, *(f"cli.{command.module}" for command in cli.COMMANDS)):
        importlib.import_module(f"elastic_comm.{name}")
    gc.freeze()
    become(*serve())
    cli.main()  # The interpreter then ends as it does for a user.
