"""With integer weights, our logits are off by no more than rounding the activations to int8 costs the stock model."""

import pytest

from tests.support import blocks, tiny
from tests.support.specimens import CALIBRATION_IDS, INTEGER_FORMATS

# The two errors are medians of one distribution. Their ratio has a standard deviation of 0.024, and this allows five.
MARGIN = 1.12


@pytest.mark.full(but=["deepseek_v3-Q4_K", "gpt_oss-MXFP4", "qwen3_next-Q8_0", "qwen3_moe-act-order"])
@pytest.mark.parametrize("kind", INTEGER_FORMATS)
@pytest.mark.parametrize("variant", ["deepseek_v3", "gpt_oss", "qwen3_next", "qwen3_moe"])
def test_the_error_is_that_of_the_rounding(variant, kind, specimens, monkeypatch):
    specimen = specimens(variant, kind)
    expected = tiny.logits(specimen.stock, CALIBRATION_IDS)
    for isa in blocks.ISAS:
        monkeypatch.setenv("KTRANSFORMERS_ISA", isa)
        for fuse in (True, False):
            error = tiny.relative_error(tiny.logits(specimen.load(fuse=fuse, threads=1), CALIBRATION_IDS), expected)
            assert error < MARGIN * specimen.int8_error, (isa, fuse)
