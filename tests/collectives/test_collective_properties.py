"""Every collective, type, reduction, algorithm and transport against NumPy."""

import itertools

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.collective_cases import COLLECTIVES, LAYOUTS, REDUCING, Case, run_case
from support.dtypes import DTYPES
from support.workers import results

from elastic_comm.config import ALGORITHMS
from elastic_comm.core.calls import REDUCTIONS

# The host of each rank. Hosts share no memory, so "mixed" uses both transports.
PLACEMENTS = {
    "shm": ("a",) * 4,
    "tcp": ("a",) * 3,
    "mixed": ("a", "b", "a", "b", "a"),
}


def on_host(host, function, *arguments):
    import elastic_comm as ec
    from elastic_comm.host import links

    links.memory_domain = lambda: host
    with ec.init(config={"host": host}) as comm:
        return function(comm, *arguments)


def start(job, hosts, function, *arguments, **settings):
    return [
        job.start(on_host, host, function, *arguments, init=False, size=len(hosts), **settings)
        for host in hosts
    ]


def run_twice(comm, drawn):
    # The second time the plan is known, so the call takes the fast path where it can.
    for case in drawn:
        try:
            run_case(comm, case)
            run_case(comm, case)
        except Exception as error:
            error.add_note(f"rank {comm.rank} in {case}")
            raise


@st.composite
def cases(draw, size):
    dtype = draw(st.sampled_from(DTYPES))
    sliced = st.integers(70_000, 400_000).map(lambda nbytes: nbytes // dtype.itemsize)
    return Case(
        collective=draw(st.sampled_from(COLLECTIVES)),
        dtype=dtype,
        rows=draw(st.integers(0, size + 1) | st.integers(0, 3000) | sliced),
        row=draw(st.sampled_from([(), (), (3,), (2, 1), (0,)])),
        op=draw(st.sampled_from([op for op in REDUCTIONS if (op, dtype) != ("avg", bool)])),
        root=draw(st.integers(0, size - 1)),
        uneven=draw(st.booleans()),
        output=draw(st.sampled_from(["given", "absent", "aliased"])),
        layout=draw(st.sampled_from(("plain", *LAYOUTS))),
        blocking=draw(st.booleans()),
        seed=draw(st.integers(0, 1000)),
    )


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_random_calls(plain_job, algo, placement):
    hosts = PLACEMENTS[placement]
    drawn, transports = [], "tcp" if placement == "tcp" else None

    @settings(
        max_examples=50,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(len(hosts)))
    def collect(case):
        drawn.append(case)

    collect()
    results(start(plain_job, hosts, run_twice, drawn, algo=algo, transports=transports))


def every_combination(comm):
    ran = 0
    for collective, dtype in itertools.product(COLLECTIVES, DTYPES):
        for op in REDUCTIONS if collective in REDUCING else ["sum"]:
            if (op, dtype) != ("avg", bool):
                run_case(comm, Case(collective, dtype, 131, op=op, root=ran % comm.size, seed=ran))
                ran += 1
    return ran


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_operation_type_and_reduction(plain_job, algo, transport):
    workers = start(plain_job, "aab" if transport == "tcp" else "aaa", every_combination, algo=algo)
    assert results(workers) == [5 * 15 + 3 * 74] * 3


def awkward_lengths(comm):
    lengths = {0, 1, comm.size - 1, 300_001}
    for collective, rows, uneven in itertools.product(COLLECTIVES, sorted(lengths), [False, True]):
        run_case(comm, Case(collective, DTYPES[5], rows, root=comm.size - 1, uneven=uneven))
    return comm.size


@pytest.mark.parametrize("hosts", ["a", "aa", "aab", "aaabb", "abccc"])
def test_awkward_lengths_on_unequal_hosts(plain_job, hosts):
    assert results(start(plain_job, hosts, awkward_lengths)) == [len(hosts)] * len(hosts)
