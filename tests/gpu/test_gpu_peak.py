"""The kernel that weights a gradient and finds its largest magnitude."""

import math

import pytest

pytestmark = pytest.mark.gpu


def _beside_pytorch():
    import torch

    from elastic_comm.torch.guard.summary import Summariser

    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64):
        for start, stop in ((0, 1), (0, 77), (1, 4099), (0, 3_000_001)):
            for factor, odd in ((1.0, None), (1 / 3, -1e4), (1 / 3, math.nan), (1.0, -math.inf)):
                whole = torch.randn(stop + 9, dtype=dtype, device="cuda")
                if odd is not None:
                    whole[stop - 1 if factor == 1 else (start + stop) // 2] = odd
                expected = whole.clone()
                real = torch.view_as_real(expected) if whole.is_complex() else expected
                peak = float(real[start:stop].mul_(factor).abs().max())
                summariser = Summariser(whole.device, detailed=False)
                summariser.add(whole[start:stop], factor)
                assert str(summariser.result().peak) == str(peak)
                torch.testing.assert_close(whole, expected, rtol=0, atol=0, equal_nan=True)

    # A run of neighbours is read whole, and what lies between two runs is not.
    for place, counts in ((0, True), (699, True), (700, False), (701, True), (999, True)):
        whole, summariser = torch.ones(1000, device="cuda"), Summariser(None, detailed=False)
        whole[place] = -5
        summariser.add_all([whole[:3], whole[3:3], whole[3:700], whole[701:800], whole[800:]])
        assert summariser.result().peak == (5 if counts else 1)


def test_it_gives_the_bits_and_the_peak_that_pytorch_does():
    from support.workers import Job

    with Job(None) as job:
        job.start(_beside_pytorch, init=False).result()
