"""The self-checks of the sparse kernels pass at the published sizes, and notice a wrong kernel."""

import pytest

from ktransformers.kernels.gpu.sparse import checks, indexer
from ktransformers.kernels.gpu.sparse.checks import AttentionCheck, BlockIndexerCheck, CompressorCheck, IndexerCheck
from ktransformers.kernels.self_check import MismatchError

pytestmark = pytest.mark.full

PUBLISHED = {
    "deepseek_v32": [IndexerCheck(64, 128, 2048), AttentionCheck(32, 1, (512, 64, 0), 2048)],
    "deepseek_v4": [
        CompressorCheck(1024, 4, overlaps=True, has_gates=True, has_bias=True),
        CompressorCheck(512, 128, overlaps=False, has_gates=True, has_bias=True),
        AttentionCheck(16, 1, (512, 0, 0), 512, tokens_per_row=4, window=128),
        AttentionCheck(16, 1, (512, 0, 0), tokens_per_row=128, window=128),
        AttentionCheck(16, 1, (512, 0, 0), tokens_per_row=0, window=128),
    ],
    "qwen4": [
        CompressorCheck(128, 4, overlaps=False, has_gates=False, has_bias=False, pairs=32),
        IndexerCheck(4, 128, 512, tokens_per_row=4, is_weighted=False),
        AttentionCheck(24, 2, (256, 0, 256), 512, rows_per_entry=4, keeps_tail=True),
    ],
    "minimax_m3": [
        BlockIndexerCheck(4, 128, 16, size=128, local_blocks=1),
        AttentionCheck(64, 4, (128, 0, 128), 16, selections=4, rows_per_entry=128),
    ],
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_the_kernels_pass(gpu, family):
    for check in PUBLISHED[family]:
        check(gpu)


def without_recent_keys(attend):
    return lambda gpu, queries, recent, *others: attend(gpu, queries, None, *others)


def with_other_queries(select):
    return lambda gpu, queries, *others: select(gpu, -queries, *others)


def without_gates(compress):
    return lambda gpu, values, gates, *others: compress(gpu, values, 0 * gates, *others)


@pytest.mark.parametrize(
    ("check", "module", "name", "spoil"),
    [
        (IndexerCheck(4, 16, 8), indexer, "select", with_other_queries),
        (BlockIndexerCheck(2, 16, 3, size=8, local_blocks=1), indexer, "select_blocks", with_other_queries),
        (CompressorCheck(32, 4, overlaps=True, has_gates=True, has_bias=True), checks, "compress", without_gates),
        (
            AttentionCheck(2, 1, (16, 0, 16), 4, rows_per_entry=4, keeps_tail=True),
            checks,
            "attend",
            without_recent_keys,
        ),
    ],
    ids=["select", "select_blocks", "compress", "attend"],
)
def test_a_wrong_kernel_is_noticed(gpu, monkeypatch, check, module, name, spoil):
    check(gpu)
    monkeypatch.setattr(module, name, spoil(getattr(module, name)))
    with pytest.raises(MismatchError):
        check(gpu)
