"""The last entry of selection.txt. It judges the tests before it, so pytest collects it only by name."""

import pytest

from tests.gpu.support import compiled
from tests.gpu.support.compilation import product_kernels


@pytest.mark.simulated
def test_every_kernel_has_run():
    assert product_kernels() - compiled.executed == set(), "add a test of each to tests/gpu/compiled/selection.txt"
