"""The kernels of sparse attention, against torch on each sequence's own rows."""

import pytest
import torch

from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.kernels.gpu.rope import PAD_SLOT_ID
from ktransformers.kernels.gpu.sparse import indexer
from ktransformers.kernels.gpu.sparse.attention import Recent, Selected, attend
from ktransformers.kernels.gpu.sparse.compressor import compress
from ktransformers.kernels.gpu.sparse.contexts import ContextTable, SequenceContext
from ktransformers.kernels.gpu.states import SequenceSlots, StateTable


class Batch:
    """Sequences of (new tokens, length) in scattered blocks, and then a graph's spare rows."""

    def __init__(self, gpu, *sequences, spare=0):
        self.gpu, self.sequences = gpu, sequences
        counts = [-(-length // BLOCK_SIZE) for _, length in sequences]
        self.num_blocks = sum(counts) + 1
        self.blocks = [each.tolist() for each in (torch.randperm(sum(counts)) + 1).split(counts)]
        # Each row's sequence, and the length of its context.
        self.rows = [(index, n + 1) for index, (new, stop) in enumerate(sequences) for n in range(stop - new, stop)]
        self.rows += self.rows[-1:] * spare
        self.longest = max(length for _, length in sequences)
        self._table = ContextTable(gpu, len(self.rows), self.num_blocks)
        self._table.fill([SequenceContext(new, own, n) for (new, n), own in zip(sequences, self.blocks, strict=True)])

    def slot(self, sequence, row, tokens_per_row):
        block, place = divmod((row + 1) * tokens_per_row - 1, BLOCK_SIZE)
        return self.blocks[sequence][block] * -(-BLOCK_SIZE // tokens_per_row) + place // tokens_per_row

    def cache(self, heads, width, tokens_per_row=1, make=torch.randn):
        """With each sequence's rows. All else is NaN."""
        cache = torch.full((self.num_blocks, -(-BLOCK_SIZE // tokens_per_row), heads, width), torch.nan).bfloat16()
        rows = [make((length // tokens_per_row, heads, width)).bfloat16() for _, length in self.sequences]
        for sequence, own in enumerate(rows):
            cache.flatten(0, 1)[[self.slot(sequence, row, tokens_per_row) for row in range(len(own))]] = own
        return self._table.of(cache.to(self.gpu.device), tokens_per_row), [each.float() for each in rows]

    def random(self, heads, width, make=torch.randn):
        values = make((len(self.rows), heads, width)).bfloat16()
        return values.to(self.gpu.device), values.float()

    def empty(self, heads, width, dtype=torch.float32):
        return torch.empty((len(self.rows), heads, width), dtype=dtype, device=self.gpu.device)


def integers(most):
    """Their sums are exact in any order, and many are equal."""
    return lambda shape: torch.randint(-most, most + 1, shape).float()


def best(scores, budget):
    chosen = scores.sort(descending=True, stable=True).indices[:budget].sort().values.tolist()
    return chosen + [-1] * (budget - len(chosen))


@pytest.mark.full(but=["ties", "pools"])
@pytest.mark.parametrize(
    ("heads", "width", "is_weighted", "size", "budget", "most", "sequences"),
    [
        pytest.param(2, 24, True, 1, 5, 1, [(3, 7), (1, 600)], id="ties"),
        pytest.param(3, 32, False, 3, 6, 9, [(2, 2), (2, 21), (1, 260)], id="pools"),
        pytest.param(4, 16, True, 128, 2, 9, [(2, 384), (1, 700)], id="long-entries"),
        pytest.param(64, 128, True, 1, 2048, 4, [(2, 2049), (1, 9000)], id="deepseek_v32"),
        pytest.param(64, 128, True, 4, 512, 4, [(1, 2400)], id="deepseek_v4"),
    ],
)
def test_select(gpu, heads, width, is_weighted, size, budget, most, sequences, monkeypatch):
    batch = Batch(gpu, *sequences, spare=1)
    monkeypatch.setattr(indexer, "MAX_SCORES", 2 * batch.longest // size + 32)  # two tokens at a time
    paged, keys = batch.cache(1, width, size, integers(most))
    (queries, q), (head_weights, w) = batch.random(heads, width, integers(most)), batch.random(1, heads, integers(2))
    out = batch.empty(1, budget)
    indexer.select(gpu, queries, head_weights if is_weighted else None, paged, batch.longest, out)
    for row, (sequence, length) in enumerate(batch.rows):
        products = (keys[sequence][: length // size, 0] @ q[row].T).relu()
        assert out[row, 0].tolist() == best(products @ w[row, 0] if is_weighted else products.sum(1), budget)


def test_nothing_is_scored_within_the_budget(gpu, launched):
    batch = Batch(gpu, (2, 19))
    out = batch.empty(1, 4)
    indexer.select(gpu, batch.random(2, 16)[0], None, batch.cache(1, 16, 4)[0], batch.longest, out)
    assert out.flatten().tolist() == [0, 1, 2, 3] * 2 and set(launched) == {"_choose_kernel"}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_scores_that_are_not_finite_give_entries_that_exist(gpu, value):
    batch = Batch(gpu, (1, 40))
    out, weights = batch.empty(1, 4), batch.empty(1, 2).fill_(value)
    indexer.select(gpu, batch.random(2, 16)[0], weights, batch.cache(1, 16)[0], batch.longest, out)
    assert len(set(out.flatten().tolist()) & set(range(40))) == 4


@pytest.mark.full(but=["short"])
@pytest.mark.parametrize(
    ("heads", "width", "size", "local_blocks", "budget", "sequences"),
    [
        pytest.param(2, 24, 6, 2, 4, [(2, 7), (2, 25), (1, 70)], id="short"),
        pytest.param(2, 16, 8, 0, 2, [(3, 42)], id="none-local"),
        pytest.param(4, 128, 128, 1, 16, [(2, 2305)], id="minimax_m3"),
    ],
)
def test_select_blocks(gpu, heads, width, size, local_blocks, budget, sequences):
    batch = Batch(gpu, *sequences)
    (paged, keys), (queries, q) = batch.cache(1, width, 1, integers(5)), batch.random(heads, width, integers(5))
    out = batch.empty(heads, budget)
    indexer.select_blocks(gpu, queries, paged, batch.longest, size, local_blocks, out)
    for row, (sequence, length) in enumerate(batch.rows):
        scores = torch.stack([block.amax(0) for block in (keys[sequence][:length, 0] @ q[row].T).split(size)], 1)
        scores[:, max(scores.shape[1] - local_blocks, 0) :] = torch.inf
        assert out[row].tolist() == [best(own, budget) for own in scores]


def random_selection(batch, heads, budget, count_of):
    entries = [[best(torch.rand(count_of(length)), budget) for _ in range(heads)] for _, length in batch.rows]
    return torch.tensor(entries, dtype=torch.float32).to(batch.gpu.device), entries


def assert_attended(actual, queries, keys, values, scale, sinks=None):
    """For the heads of one token that share those keys."""
    sinks = torch.full((len(queries),), -1e30) if sinks is None else sinks
    weights = torch.cat([queries @ keys.T * scale, sinks[:, None]], 1).softmax(1)[:, :-1]
    expected = weights @ values
    assert ((actual.cpu().float() - expected).norm(dim=1) <= 0.01 * expected.norm(dim=1)).all()


@pytest.fixture(params=["split", "whole"])
def splitting(request, gpu, monkeypatch):
    """A prompt has too many tokens to split their keys, and so has any step on a small GPU."""
    monkeypatch.setattr(gpu, "multiprocessors", 24 if request.param == "split" else 1)


@pytest.mark.full(but=["split-blocks", "whole-pools", "whole-blocks-with-tail"])
@pytest.mark.usefixtures("splitting")
@pytest.mark.parametrize(
    ("heads", "kv_heads", "widths", "selections", "size", "budget", "keeps_tail", "sequences"),
    [
        pytest.param(6, 2, (24, 40), 2, 6, 12, False, [(2, 8), (1, 141)], id="blocks"),
        pytest.param(4, 2, (16, 16), 1, 4, 18, True, [(2, 4), (2, 135)], id="pools"),
        pytest.param(2, 2, (16, 16), 2, 4, 3, True, [(2, 6), (2, 14)], id="blocks-with-tail"),
        pytest.param(2, 1, (16, 16), 1, 4, 3, False, [(2, 4), (1, 39)], id="without-tail"),
        pytest.param(24, 2, (256, 256), 1, 4, 512, True, [(1, 2203)], id="qwen4"),
        pytest.param(64, 4, (128, 128), 4, 128, 16, False, [(1, 2203)], id="minimax_m3"),
    ],
)
def test_grouped_attention(gpu, heads, kv_heads, widths, selections, size, budget, keeps_tail, sequences):
    batch, group = Batch(gpu, *sequences), heads // kv_heads
    (paged, rows), (queries, q) = batch.cache(kv_heads, sum(widths)), batch.random(heads, widths[0])
    unfinished = size - 1 if selections > 1 else 0
    entries, chosen = random_selection(batch, selections, budget, lambda length: (length + unfinished) // size)
    out, tail = batch.empty(heads, widths[1], torch.bfloat16), Recent(paged, tokens_per_entry=size)
    attend(gpu, queries, tail if keeps_tail else None, Selected(paged, entries, size), 0.2, out)
    for row, (sequence, length) in enumerate(batch.rows):
        for kv_head in range(kv_heads):
            own = {*chosen[row][kv_head % selections], length // size if keeps_tail else -1}
            seen = rows[sequence][[token for token in range(length) if token // size in own], kv_head]
            members = slice(kv_head * group, (kv_head + 1) * group)
            assert_attended(out[row, members], q[row, members], *seen.split(widths, 1), 0.2)


@pytest.mark.full(but=["split-narrow"])
@pytest.mark.usefixtures("splitting")
@pytest.mark.parametrize(
    ("heads", "rank", "rope", "budget", "sequences"),
    [
        pytest.param(18, 48, 8, 70, [(1, 3), (2, 150)], id="narrow"),
        pytest.param(32, 512, 64, 2048, [(1, 2100)], id="deepseek_v32"),
        pytest.param(16, 512, 0, 100, [(1, 130)], id="without-rope"),
    ],
)
def test_latent_attention(gpu, heads, rank, rope, budget, sequences):
    batch = Batch(gpu, *sequences)
    (paged, rows), (queries, q) = batch.cache(1, rank + rope), batch.random(heads, rank + rope)
    (entries, chosen), out = random_selection(batch, 1, budget, int), batch.empty(heads, rank, torch.bfloat16)
    absorbed, turned = queries[..., :rank], queries[..., rank:] if rope else None
    attend(gpu, absorbed, None, Selected(paged, entries), 0.1, out, rope_queries=turned)
    for row, (sequence, _) in enumerate(batch.rows):
        seen = rows[sequence][[token for token in chosen[row][0] if token >= 0], 0]
        assert_attended(out[row], q[row], seen, seen[:, :rank], 0.1)


@pytest.mark.full(but=["split-selected", "whole-all"])
@pytest.mark.usefixtures("splitting")
@pytest.mark.parametrize(
    ("heads", "width", "window", "size", "budget", "sequences"),
    [
        pytest.param(3, 40, 70, 3, 66, [(2, 3), (1, 290)], id="selected"),
        pytest.param(3, 40, 9, 128, None, [(2, 128), (1, 400)], id="all"),
        pytest.param(3, 40, 70, None, None, [(1, 5), (1, 100)], id="window"),
        pytest.param(64, 512, 128, 4, 512, [(1, 2100)], id="deepseek_v4"),
    ],
)
def test_attention_to_a_window_and_compressed_rows(gpu, heads, width, window, size, budget, sequences):
    batch, others, sinks = Batch(gpu, *sequences), Batch(gpu, *sequences), torch.randn(heads) + 3
    (recent, keys), (queries, q) = batch.cache(1, width), batch.random(heads, width)
    compressed, pooled = others.cache(1, width, size or 1000)  # their group has other blocks
    entries, chosen = random_selection(batch, 1, budget, lambda length: length // size) if budget else (None, None)
    out, selected = batch.empty(heads, width, torch.bfloat16), Selected(compressed, entries) if size else None
    attend(gpu, queries, Recent(recent, window), selected, 0.1, out, sinks.to(gpu.device))
    for row, (sequence, length) in enumerate(batch.rows):
        own = [each for each in chosen[row][0] if each >= 0] if budget else slice(length // (size or 1000))
        seen = torch.cat([keys[sequence][:length][-window:], pooled[sequence][own]])[:, 0]
        assert_attended(out[row], q[row], seen, seen, 0.1, sinks)


def tail_after(rows, size, overlaps):
    """Of a sequence with those rows."""
    padded = torch.nn.functional.pad(rows, (0, 0, overlaps * size, size))
    return padded[len(rows) // size * size :][: (1 + overlaps) * size]


def pooled_entry(values, gates, entry, size, overlaps):
    """`gates` have their bias."""
    own, width = slice(entry * size, (entry + 1) * size), values.shape[1] // (1 + overlaps)
    parts = [(own, slice(-width, None))]
    if overlaps and entry:
        parts.append((slice(own.start - size, own.start), slice(width)))
    pooled, logits = (torch.cat([each[part] for part in parts]) for each in (values, gates))
    return (pooled * logits.softmax(0)).sum(0)


@pytest.mark.full(but=["overlapping", "mean"])
@pytest.mark.parametrize(
    ("width", "size", "overlaps", "has_gates", "pairs", "sequences"),
    [
        pytest.param(40, 3, True, True, 0, [(7, 7), (1, 65), (5, 69)], id="overlapping"),
        pytest.param(24, 4, False, False, 6, [(9, 10), (3, 68)], id="mean"),
        pytest.param(512, 4, True, True, 0, [(6, 133)], id="deepseek_v4-4"),
        pytest.param(512, 128, False, True, 0, [(3, 257), (130, 256)], id="deepseek_v4-128"),
    ],
)
def test_compress(gpu, width, size, overlaps, has_gates, pairs, sequences):
    batch, wide = Batch(gpu, *sequences, spare=2), width * (1 + overlaps)
    histories = [
        [torch.randn(length, each) for each in (wide, wide * has_gates, pairs, pairs)] for _, length in sequences
    ]
    rows = [torch.cat([values, gates, cos, cos, sin, sin], 1) for values, gates, cos, sin in histories]
    tails, slots = torch.randn(4 * len(sequences), (1 + overlaps) * size, rows[0].shape[1]), []
    expected = tails.clone()
    for index, (new, length) in enumerate(sequences):
        slots.append(SequenceSlots(new, 4 * index, {token: 4 * index + 1 + n for n, token in enumerate({0, new // 2})}))
        tails[4 * index] = tail_after(rows[index][: length - new], size, overlaps)
        for token, slot in (*slots[-1].past_slots.items(), (new, 4 * index)):
            expected[slot] = tail_after(rows[index][: length - new + token], size, overlaps)

    tails, table = tails.to(gpu.device), StateTable(gpu, 1, len(sequences) + 1, len(batch.rows))
    table.fill([tails], slots)
    values, gates, *tables = (
        torch.stack([histories[sequence][part][length - 1] for sequence, length in batch.rows]).to(gpu.device)
        for part in range(4)
    )
    bias = torch.randn(size, wide) * has_gates
    gating = (gates[:, None], bias.to(gpu.device)) if has_gates else (None, None)
    paged, _ = batch.cache(1, width, size)
    entries = compress(gpu, values[:, None], *gating, tuple(tables) if pairs else None, overlaps, table[0], paged)

    assert torch.equal(tails.cpu(), expected)
    for row, (sequence, length) in enumerate(batch.rows):
        if length % size or row >= len(batch.rows) - 2:
            assert entries.slots[row] == PAD_SLOT_ID
            continue
        (values, gates, *tables), entry = histories[sequence], length // size - 1
        logits = bias.repeat(len(values), 1)[: len(values)] + (gates if has_gates else 0)
        assert entries.slots[row] == batch.slot(sequence, entry, size)
        torch.testing.assert_close(entries.pooled[row, 0].cpu(), pooled_entry(values, logits, entry, size, overlaps))
        for ours, own in zip(entries.tables, tables if pairs else [], strict=True):
            assert torch.equal(ours[row].cpu(), own[length - size])
