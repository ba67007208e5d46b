"""Any split of the experts between the CPU and a GPU, crossed with the features of tests/reliability."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from tests.gpu.support.models import BF16_ERROR, SMALL, in_pieces
from tests.support import tiny, topologies
from tests.support.specimens import assert_within, specimen

THRESHOLD = 9
splits = st.fixed_dictionaries(
    {
        "gpu_experts": st.sampled_from([3, 0, 1, 8]),
        "gpu_prefill_threshold": st.sampled_from([THRESHOLD, 0]),
        "fuse": st.sampled_from([True, False]),
        "use_cuda_graph": st.sampled_from([True, False]),
        "threads": st.integers(1, 2),
    }
)
formats = st.sampled_from(["bf16", "fp8", "w4a16", "act-order", "Q8_0", "MXFP4"])
sizes = st.sampled_from([THRESHOLD - 1, THRESHOLD, 1, 2, BLOCK_SIZE - 1])


@pytest.mark.parametrize(
    "variant", ["qwen3_moe", *(pytest.param(name, marks=pytest.mark.full) for name in ("deepseek_v3", "mixtral"))]
)
def test_any_split_matches_stock(variant, search, tmp_path_factory):
    specimens = cache(lambda kind: specimen(variant, kind, tmp_path_factory.mktemp("specimen"), **SMALL))

    @given(formats, splits, st.integers(1, 2), st.booleans(), st.lists(sizes, min_size=2, max_size=3))
    def test(kind, split, nodes, refreshes, pieces):
        made, pieces = specimens(kind), [*pieces, 1, 1]
        with pytest.MonkeyPatch.context() as patch:
            topologies.describe(patch, tmp_path_factory.mktemp("machine"), ["0-1", "2-3"][:nodes])
            refreshes &= split["gpu_prefill_threshold"] > 0
            model = made.load(device="cuda", refresh_gpu_experts=refreshes, **split)
        ids = tiny.ids(sum(pieces))
        assert_within(max(made.tolerance, 4 * BF16_ERROR), in_pieces(model, ids, pieces), tiny.logits(made.stock, ids))

    search(test, quick=1, full=5)
