"""No call writes into an array whose library has not said that it may."""

import importlib.util

import numpy as np
import pytest

from elastic_comm.core.arrays import describe


class Immutable:
    """As JAX does, it answers with the old form of DLPack, which has no flag for read-only."""

    def __init__(self, values):
        self._array = np.array(values)

    def __array__(self, dtype=None, copy=None):
        return self._array.copy()

    def __dlpack__(self, **wishes):
        return self._array.__dlpack__()


def of_jax(values):
    import jax.numpy

    return jax.numpy.asarray(values)


def only_read(comm, make):
    own = np.full(2, comm.rank + 1, np.float32)
    x = make(own)
    for attempt in (
        lambda: describe(x, "x", writable=True),
        lambda: comm.all_reduce(x),
        lambda: comm.all_reduce(own, out=x),
        lambda: comm.reduce(x, root=comm.rank),
        lambda: comm.broadcast(x, root=1 - comm.rank),
        lambda: comm.all_gather(own[:1], out=x),
        lambda: comm.recv(x, 1 - comm.rank),
    ):
        with pytest.raises(ValueError, match=r"read-only.*immutable"):
            attempt()
    assert comm.all_gather(x).tolist() == [1, 1, 2, 2]
    assert comm.reduce_scatter(x).tolist() == [3]
    assert np.asarray(x).tolist() == own.tolist()


def test_an_array_in_the_old_form_of_dlpack_is_only_read(plain_job):
    plain_job.run(2, only_read, Immutable)


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="pip install jax")
def test_an_array_of_jax_is_only_read(plain_job, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    plain_job.run(2, only_read, of_jax)
