"""What the kernels ask of the links, by the model in benchmarks/gpu_links.py. It needs no GPU."""

import runpy
from types import SimpleNamespace

import pytest
from support.commands import ROOT

from elastic_comm.core.calls import Collective

model = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/gpu_links.py")))
every_collective = pytest.mark.parametrize(
    "collective", model.COLLECTIVES, ids=lambda each: each.name.lower()
)


@pytest.mark.parametrize("fact", model.FACTS)
def test_the_kernels_still_have_the_code_that_the_model_rests_on(fact):
    for file, code in model.FACTS[fact]:
        assert code in model.code_in(file), file


@every_collective
def test_the_bytes_through_the_busiest_port(collective):
    for size in model.RANKS:
        out_of, into = model.load_of(collective, size, model.LARGE_BYTES).ratios
        assert 1 <= out_of <= model.BYTES_TARGET and 1 <= into <= model.BYTES_TARGET


@every_collective
def test_a_small_call_takes_one_trip(collective):
    for size in model.RANKS:
        assert model.load_of(collective, size, model.SMALL_BYTES).trips == 1


def test_every_wait_polls_at_home():
    assert model.polls_at_home()


def test_each_protocol_of_an_all_reduce_among_eight():
    for nbytes, protocol, times, trips in (
        (1 << 10, "packets", 14, 1),
        (1 << 17, "one_shot", 7, 3),
        (1 << 20, "two_shot", 1.75, 6),
    ):
        load = model.load_of(Collective.ALL_REDUCE, 8, nbytes)
        assert (load.protocol, load.trips) == (protocol, trips)
        assert load.sent == load.received == [times * nbytes] * 8


@pytest.mark.parametrize(
    ("options", "counts"),
    [([], (0, 0, 0)), (["--large", "128K"], (18, 0, 0)), (["--small", "1M"], (0, 56, 0))],
    ids=["targets", "too short for two hops", "too long for packets"],
)
def test_the_benchmark_counts_the_cells_that_miss(monkeypatch, capsys, options, counts):
    monkeypatch.setattr("sys.argv", ["gpu_links.py", *options])
    model.main()
    assert [line.split()[:4] for line in capsys.readouterr().out.splitlines()[-3:]] == [
        [f"{name}:", str(count), "of", "56"]
        for name, count in zip(("bytes", "trips", "polling"), counts, strict=True)
    ]
