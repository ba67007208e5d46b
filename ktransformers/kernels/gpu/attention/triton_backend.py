"""Our own attention kernels: paged decode and causal prefill. Their softmax is in base 2, which the hardware has.

A graph fixes the grid, so the work is divided on the device: the contexts of all rows are cut into at most `slots`
parts of about one size. One kernel attends each part, and another merges each row's parts.
"""

import math

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.attention.base import BLOCK_SIZE, Backend, DecodeMetadata, Decoder, LatentShape, Shape
from ktransformers.kernels.gpu.attention.tiles import DecodeTile, PrefillTile, decode_tile, padded, prefill_tile
from ktransformers.kernels.gpu.device import Gpu

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # where a running maximum starts: finite, so that a wholly masked tile gives no NaN


@triton.jit
def load_rows(starts: tl.tensor, is_wanted: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """[rows, PADDED] from a pointer a row, with zeros in place of what is not read."""
    columns = tl.arange(0, PADDED)[None, :]
    mask = is_wanted[:, None]
    if WIDTH < PADDED:
        mask &= columns < WIDTH
    return tl.load(starts[:, None] + columns, mask=mask, other=0.0)


@triton.jit
def store_rows(starts: tl.tensor, is_wanted: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, rows.shape[1])[None, :]
    tl.store(starts[:, None] + columns, rows.to(starts.dtype.element_ty), mask=is_wanted[:, None] & (columns < WIDTH))


MERGE_ELEMENTS = 4096  # of partial results, in one program's registers


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, addend: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return tl.dot(b.T, a.T, addend.T).T if TRANSPOSED else tl.dot(a, b, addend)


@triton.jit
def _tiles_per_part(tiles: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """An even share, unless rounding each row's parts up would then need more slots than there are."""
    total = tl.maximum(tl.sum(tiles), 1)
    even = tl.cdiv(total, slots)
    safe = tl.cdiv(total, slots + 1 - tl.sum((tiles > 0).to(tl.int32)))
    return tl.where(tl.sum(tl.cdiv(tiles, even)) <= slots, even, safe)


@triton.jit(do_not_specialize=["rows", "max_pages", "window"], do_not_specialize_on_alignment=["lengths"])
def attend_parts_kernel(
    queries: tl.tensor,
    pages: tl.tensor,
    tables: tl.tensor,
    lengths: tl.tensor,
    partials: tl.tensor,  # [slots, heads, WIDTH]: each part's own attention output
    log_totals: tl.tensor,  # [slots, heads]: and the log of its softmax's denominator
    spans: tl.tensor,  # [rows, 2]: each row's first slot, and the one after its last
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    page_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    rows: tl.tensor,
    max_pages: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,  # key columns beyond WIDTH
    IS_LATENT: tl.constexpr,
    PAGE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,  # constant, so that a tile's addresses take few registers
    PADDED_ROWS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    head_tile, slot = tl.program_id(0), tl.program_id(1)
    every_row = tl.arange(0, PADDED_ROWS)
    every_length = tl.load(lengths + every_row, mask=every_row < rows, other=0)
    tiles = tl.cdiv(every_length, TILE_TOKENS) - tl.maximum(every_length - window, 0) // TILE_TOKENS
    share = _tiles_per_part(tiles, tl.num_programs(1))
    parts = tl.cdiv(tiles, share)
    ends = tl.cumsum(parts, 0)
    if head_tile + slot == 0:
        tl.store(spans + 2 * every_row, ends - parts, mask=every_row < rows)
        tl.store(spans + 2 * every_row + 1, ends, mask=every_row < rows)
    row = tl.sum((ends <= slot).to(tl.int32))
    if row >= rows:
        return

    part = slot - tl.sum(tl.where(ends <= slot, parts, 0))
    length = tl.sum(tl.where(every_row == row, every_length, 0))
    first = tl.maximum(length - window, 0)
    begin = (first // TILE_TOKENS + part * share) * TILE_TOKENS
    end = tl.minimum(begin + share * TILE_TOKENS, length)

    kv_head = head_tile // tl.cdiv(GROUP, TILE_HEADS)
    members = head_tile % tl.cdiv(GROUP, TILE_HEADS) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    heads, is_head = kv_head * GROUP + members, members < GROUP
    query_rows = queries + row * query_row_stride + heads * query_head_stride
    query = load_rows(query_rows, is_head, WIDTH, PADDED_WIDTH)
    if ROPE:
        rope_query = load_rows(query_rows + WIDTH, is_head, ROPE, PADDED_ROPE)

    tokens = tl.arange(0, TILE_TOKENS)
    peak = tl.full([TILE_HEADS], LOWEST, tl.float32)
    totals = tl.zeros([TILE_HEADS, TILE_TOKENS], tl.float32)  # summed after the loop, since that crosses warps
    weighted = tl.zeros([TILE_HEADS, PADDED_WIDTH], tl.float32)
    for start in range(begin, end, TILE_TOKENS):
        page = tl.load(tables + row * max_pages + start // PAGE).to(tl.int64)
        cached = pages + page * page_stride + kv_head * kv_head_stride + start % PAGE * TOKEN_STRIDE
        cached += tokens * TOKEN_STRIDE
        is_visible = (start + tokens >= first) & (start + tokens < length)
        key = load_rows(cached, is_visible, WIDTH, PADDED_WIDTH)
        value = key if IS_LATENT else load_rows(cached + WIDTH, is_visible, WIDTH, PADDED_WIDTH)
        # Where Triton sees one product feed another, it lays all warps along one side of the first, which is too short
        # for them here, and so repeats work. Scaling the two apart, and masking in a branch, keep it from seeing that.
        scores = _product(query, key.T, tl.zeros_like(totals), TRANSPOSED) * (scale * LOG2_E)
        if ROPE:
            rope_key = load_rows(cached + WIDTH, is_visible, ROPE, PADDED_ROPE)
            scores += _product(rope_query, rope_key.T, tl.zeros_like(totals), TRANSPOSED) * (scale * LOG2_E)
        if (start < first) | (start + TILE_TOKENS > length):
            scores = tl.where(is_visible[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp2(peak - new_peak)[:, None]
        weights = tl.exp2(scores - new_peak[:, None])
        totals = totals * decay + weights
        weighted = _product(weights.to(value.dtype), value, weighted * decay, TRANSPOSED)
        peak = new_peak

    total = tl.sum(totals, 1)
    results = slot * HEADS + heads
    store_rows(partials + results * WIDTH, is_head, weighted * (1 / total)[:, None], WIDTH)
    tl.store(log_totals + results, peak + tl.log2(total), mask=is_head)


@triton.jit
def merge_parts_kernel(
    partials: tl.tensor,
    log_totals: tl.tensor,
    spans: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    out_row_stride: tl.tensor,
    out_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_PARTS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    head, row = tl.program_id(1), tl.program_id(2)
    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    begin, end = tl.load(spans + 2 * row), tl.load(spans + 2 * row + 1)
    # The sink is a part whose output is zeros. Without one that part weighs nothing, unless it is the row's only one.
    peak = tl.full([], LOWEST, tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + head) * LOG2_E)
    total = tl.full([], 1, tl.float32)
    merged = tl.zeros([TILE_COLUMNS], tl.float32)
    for start in range(begin, end, TILE_PARTS):
        slots = start + tl.arange(0, TILE_PARTS)[:, None]
        results = slots * HEADS + head
        logs = tl.load(log_totals + results, mask=slots < end, other=float("-inf"))
        is_wanted = (slots < end) & (columns[None, :] < WIDTH)
        partial = tl.load(partials + results * WIDTH + columns[None, :], mask=is_wanted, other=0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(logs - new_peak)
        total = total * decay + tl.sum(weights)
        merged = merged * decay + tl.sum(weights * partial, 0)
        peak = new_peak
    target = out + row * out_row_stride + head * out_head_stride + columns
    tl.store(target, (merged / total).to(out.dtype.element_ty), mask=columns < WIDTH)


class TritonDecoder(Decoder):
    def __init__(self, shape: Shape, batch: DecodeMetadata, tile: DecodeTile | None = None) -> None:
        super().__init__(shape, batch)
        self.tile = tile = tile or decode_tile(self.gpu.capability, shape)
        self.head_tiles = shape.kv_heads * triton.cdiv(shape.heads // shape.kv_heads, tile.heads)
        most_tiles = batch.max_pages * BLOCK_SIZE // tile.tokens
        if shape.window:
            most_tiles = min(most_tiles, triton.cdiv(shape.window, tile.tokens) + 1)
        one_wave = self.gpu.multiprocessors * tile.resident // self.head_tiles
        self.slots = min(max(one_wave, 2 * batch.rows), most_tiles * batch.rows)

        device = self.gpu.device
        self.partials = torch.empty(self.slots, shape.heads, shape.value_width, dtype=torch.float32, device=device)
        self.log_totals = torch.empty(self.slots, shape.heads, dtype=torch.float32, device=device)
        self.spans = torch.empty(batch.rows, 2, dtype=torch.int32, device=device)

    def __call__(
        self, queries: torch.Tensor, pages: torch.Tensor, out: torch.Tensor, sinks: torch.Tensor | None = None
    ) -> None:
        self._attend(queries, pages)
        self._merge(out, sinks)

    def _attend(self, queries: torch.Tensor, pages: torch.Tensor) -> None:
        shape, batch, tile = self.shape, self.batch, self.tile
        rope = shape.key_width - shape.value_width
        self.gpu.launch(
            attend_parts_kernel,
            (self.head_tiles, self.slots),
            *(queries, pages, batch.tables, batch.lengths, self.partials, self.log_totals, self.spans),
            *queries.stride()[:2],
            *(pages.stride(0), pages.stride(2)),
            *(batch.rows, batch.max_pages, shape.window or batch.max_pages * BLOCK_SIZE, float(shape.scale)),
            HEADS=shape.heads,
            GROUP=shape.heads // shape.kv_heads,
            WIDTH=shape.value_width,
            ROPE=rope,
            IS_LATENT=isinstance(shape, LatentShape),
            PAGE=BLOCK_SIZE,
            TOKEN_STRIDE=pages.stride(1),
            PADDED_ROWS=max(padded(batch.rows), 32),  # a warp's worth, so that all small batches share one compilation
            PADDED_WIDTH=padded(shape.value_width),
            PADDED_ROPE=padded(rope),
            TILE_HEADS=tile.heads,
            TILE_TOKENS=tile.tokens,
            TRANSPOSED=tile.is_transposed,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _merge(self, out: torch.Tensor, sinks: torch.Tensor | None) -> None:
        shape, rows = self.shape, self.batch.rows
        parts = min(padded(self.slots // rows), 256)
        columns = min(padded(shape.value_width), MERGE_ELEMENTS // parts)
        self.gpu.launch(
            merge_parts_kernel,
            (triton.cdiv(shape.value_width, columns), shape.heads, rows),
            *(self.partials, self.log_totals, self.spans, sinks, out),
            *out.stride()[:2],
            HEADS=shape.heads,
            WIDTH=shape.value_width,
            TILE_PARTS=parts,
            TILE_COLUMNS=columns,
            num_warps=4,
            num_stages=1,
        )


@triton.jit(do_not_specialize=["count", "length", "window"])
def prefill_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    shared_keys: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    out_stride: tl.tensor,
    out_head_stride: tl.tensor,
    shared_stride: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    HAS_WINDOW: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    # The last queries have the most to do, so they start first.
    first_query = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE_QUERIES
    head = tl.program_id(1).to(tl.int64)
    tokens = first_query + tl.arange(0, TILE_QUERIES)
    query_rows = queries + head * query_head_stride + tokens.to(tl.int64) * query_stride
    query = load_rows(query_rows, tokens < count, KEY, PADDED_KEY)
    if ROPE:
        rope_query = load_rows(query_rows + KEY, tokens < count, ROPE, PADDED_ROPE)
    keys += head // GROUP * key_head_stride
    values += head // GROUP * value_head_stride

    # Three runs of tiles: those that the window's edge crosses, those that every query sees, and the diagonal.
    positions = tl.minimum(length - count + tokens, length - 1)
    earliest = length - count + first_query
    end = tl.minimum(earliest + TILE_QUERIES, length)
    begin = tl.maximum(earliest + 1 - window, 0)
    diagonal = begin + (earliest + 1 - begin) // TILE_KEYS * TILE_KEYS
    inside = tl.minimum(begin + tl.cdiv(tl.maximum(end - window, 0) - begin, TILE_KEYS) * TILE_KEYS, diagonal)
    bounds = begin, inside, diagonal, end

    # The sink is a key whose value is zeros. Without one, that key weighs nothing.
    peak = tl.full([TILE_QUERIES], LOWEST, tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + head) * LOG2_E)
    total = tl.full([TILE_QUERIES], 1, tl.float32)
    weighted = tl.zeros([TILE_QUERIES, PADDED_VALUE], tl.float32)
    offsets = tl.arange(0, TILE_KEYS)
    for run in tl.static_range(0 if HAS_WINDOW else 1, 3):
        for start in range(bounds[run], bounds[run + 1], TILE_KEYS):
            exists = start + offsets < end if run == 2 else tl.full([TILE_KEYS], True, tl.int1)
            far = tl.cast(start, tl.int64)
            key = load_rows(keys + far * key_stride + offsets * key_stride, exists, KEY, PADDED_KEY)
            scores = tl.dot(query, key.T)
            if ROPE:
                shared_rows = shared_keys + far * shared_stride + offsets * shared_stride
                scores = tl.dot(rope_query, load_rows(shared_rows, exists, ROPE, PADDED_ROPE).T, scores)
            if run != 1:
                age = positions[:, None] - (start + offsets)[None, :]
                is_visible = (age >= 0) & (age < window) if HAS_WINDOW else age >= 0
                scores = tl.where(is_visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
            decay = tl.exp2(peak - new_peak)
            weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
            total = total * decay + tl.sum(weights, 1)
            value = load_rows(values + far * value_stride + offsets * value_stride, exists, VALUE, PADDED_VALUE)
            weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None])
            peak = new_peak

    out_rows = out + head * out_head_stride + tokens.to(tl.int64) * out_stride
    store_rows(out_rows, tokens < count, weighted * (1 / total)[:, None], VALUE)


def prefill(
    gpu: Gpu,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    out: torch.Tensor,
    scale: float,
    window: int = 0,
    sinks: torch.Tensor | None = None,
    shared_keys: torch.Tensor | None = None,
    tile: PrefillTile | None = None,
) -> None:
    count, heads, _ = queries.shape
    length, kv_heads, key_width = keys.shape
    rope, value_width = queries.shape[2] - key_width, values.shape[2]
    if not count:
        return
    tile = tile or prefill_tile(gpu.capability, key_width, value_width)
    gpu.launch(
        prefill_kernel,
        (triton.cdiv(count, tile.queries), heads),
        *(queries, keys, values, shared_keys, sinks, out),
        *(stride for tensor in (queries, keys, values, out) for stride in tensor.stride()[:2]),
        0 if shared_keys is None else shared_keys.stride(0),
        *(count, length, window or length, float(scale)),
        GROUP=heads // kv_heads,
        KEY=key_width,
        ROPE=rope,
        VALUE=value_width,
        HAS_WINDOW=window > 0,
        PADDED_KEY=padded(key_width),
        PADDED_ROPE=padded(rope),
        PADDED_VALUE=padded(value_width),
        TILE_QUERIES=tile.queries,
        TILE_KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


class TritonBackend(Backend):
    name = "triton"
    prefill = staticmethod(prefill)

    def decoder(self, shape: Shape, batch: DecodeMetadata) -> Decoder:
        return TritonDecoder(shape, batch)
