"""Our own attention kernels: paged decode and causal prefill. Their softmax is in base 2, which the hardware has.

Decode is split-KV (flash-decoding). A CUDA graph fixes the grid, so the work is divided on the device: the contexts of
all rows are cut into at most `max_splits` splits of about one size. One kernel attends each, and another merges them.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ktransformers.kernels.gpu.attention.base import BLOCK_SIZE, Backend, DecodeMetadata, Decoder, LatentShape, Shape
from ktransformers.kernels.gpu.device import A100, HOPPER, Gpu
from ktransformers.kernels.gpu.inputs import Inputs, store_inputs

LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # where a running maximum starts: finite, so that a wholly masked tile gives no NaN
MERGE_ELEMENTS = 4096  # of partial results, in one program's registers


class DecodeTile(NamedTuple):
    heads: int
    tokens: int  # divides a block
    warps: int
    stages: int  # reading the block table takes half, so 5 keeps two tiles of the cache in flight
    resident: int  # programs that a multiprocessor holds at once
    is_transposed: bool = False  # heads are the products' columns, so that few of them still fill an instruction


class PrefillTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def padded(size: int) -> int:
    """The side of a Triton matrix that holds `size`."""
    return max(1 << (size - 1).bit_length(), 16)


def decode_tile(capability: tuple[int, int], shape: Shape) -> DecodeTile:
    """Hopper has 227 kB of shared memory and matrix instructions of 64 rows. Other tiles fit the 99 kB of any GPU."""
    is_hopper = capability == HOPPER
    if not isinstance(shape, LatentShape):
        widest = max(shape.key_width, shape.value_width)
        tokens = 64 if widest <= 128 else 32 if widest <= 256 else 16
        return DecodeTile(16, tokens, warps=4, stages=5 if is_hopper else 3, resident=2)
    # Each tile of heads reads the whole cache, so it holds as many as its accumulators have room for.
    if is_hopper and shape.heads > 32:
        return DecodeTile(64, 64, warps=8, stages=2, resident=1)
    if is_hopper and shape.heads > 16:
        return DecodeTile(32, 64, warps=8, stages=3, resident=1, is_transposed=True)
    return DecodeTile(16, 32, warps=4, stages=5, resident=2 if is_hopper else 1)


def prefill_tile(capability: tuple[int, int], key_width: int, value_width: int) -> PrefillTile:
    widest = max(key_width, value_width)
    if widest > 256:
        return PrefillTile(32, 16, warps=8, stages=2)
    if capability == HOPPER:
        return PrefillTile(128, 64 if widest <= 128 else 32, warps=8, stages=3)
    if widest <= 128:
        return PrefillTile(128, 64 if widest <= 64 else 32, warps=8, stages=3)
    return PrefillTile(64, 32, warps=8, stages=3 if capability == A100 else 2)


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


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, addend: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return tl.dot(b.T, a.T, addend.T).T if TRANSPOSED else tl.dot(a, b, addend)


@triton.jit
def _uniform(value: tl.tensor) -> tl.tensor:
    """The same value, by a reduction within each warp. The assembler then knows that all its threads agree.

    It does not know that of a reduction across warps, and a loop that might diverge takes more registers.
    """
    return tl.max(value + tl.zeros([32], tl.int32))


@triton.jit
def _tiles_per_split(tiles: tl.tensor, max_splits: tl.tensor) -> tl.tensor:
    """An even share, unless rounding each row's splits up would then make more than `max_splits`."""
    total = tl.maximum(tl.sum(tiles), 1)
    even = tl.cdiv(total, max_splits)
    safe = tl.cdiv(total, max_splits + 1 - tl.sum((tiles > 0).to(tl.int32)))
    return tl.where(tl.sum(tl.cdiv(tiles, even)) <= max_splits, even, safe)


@triton.jit(do_not_specialize=["rows", "max_blocks", "window"], do_not_specialize_on_alignment=["seq_lens"])
def attend_splits_kernel(
    queries: tl.tensor,
    kv_cache: tl.tensor,
    block_tables: tl.tensor,
    seq_lens: tl.tensor,
    partials: tl.tensor,  # [max_splits, heads, VALUE]: each split's own attention output
    lse: tl.tensor,  # [max_splits, heads]: and the log-sum-exp of its scores
    spans: tl.tensor,  # [rows, 2]: each row's first split, and the one after its last
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    block_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    rows: tl.tensor,
    max_blocks: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    ROPE: tl.constexpr,  # the columns of a latent's key that follow the first KEY
    VALUE: tl.constexpr,
    IS_LATENT: tl.constexpr,  # then the first KEY columns are also the value
    BLOCK_TOKENS: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,  # constant, so that a tile's addresses take few registers
    PADDED_ROWS: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    head_tile, split = tl.program_id(0), tl.program_id(1)
    every_row = tl.arange(0, PADDED_ROWS)
    every_length = tl.load(seq_lens + every_row, mask=every_row < rows, other=0)
    tiles = tl.cdiv(every_length, TILE_TOKENS) - tl.maximum(every_length - window, 0) // TILE_TOKENS
    share = _tiles_per_split(tiles, tl.num_programs(1))
    splits = tl.cdiv(tiles, share)
    ends = tl.cumsum(splits, 0)
    if head_tile + split == 0:
        tl.store(spans + 2 * every_row, ends - splits, mask=every_row < rows)
        tl.store(spans + 2 * every_row + 1, ends, mask=every_row < rows)
    row = _uniform(tl.sum((ends <= split).to(tl.int32)))
    if row >= rows:
        return

    split_in_row = split - tl.sum(tl.where(ends <= split, splits, 0))
    length = _uniform(tl.sum(tl.where(every_row == row, every_length, 0)))
    first = tl.maximum(length - window, 0)
    begin = _uniform((first // TILE_TOKENS + split_in_row * share) * TILE_TOKENS)
    end = _uniform(tl.minimum(begin + share * TILE_TOKENS, length))

    kv_head = head_tile // tl.cdiv(GROUP, TILE_HEADS)
    members = head_tile % tl.cdiv(GROUP, TILE_HEADS) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    heads, is_head = kv_head * GROUP + members, members < GROUP
    query_rows = queries + row * query_row_stride + heads * query_head_stride
    query = load_rows(query_rows, is_head, KEY, PADDED_KEY)
    if ROPE:
        rope_query = load_rows(query_rows + KEY, is_head, ROPE, PADDED_ROPE)

    tokens = tl.arange(0, TILE_TOKENS)
    maximum = tl.full([TILE_HEADS], LOWEST, tl.float32)
    totals = tl.zeros([TILE_HEADS, TILE_TOKENS], tl.float32)  # summed after the loop, since that crosses warps
    weighted = tl.zeros([TILE_HEADS, PADDED_VALUE], tl.float32)
    for start in range(begin, end, TILE_TOKENS):
        block = tl.load(block_tables + row * max_blocks + start // BLOCK_TOKENS).to(tl.int64)
        cached = kv_cache + block * block_stride + kv_head * kv_head_stride + start % BLOCK_TOKENS * TOKEN_STRIDE
        cached += tokens * TOKEN_STRIDE
        is_visible = (start + tokens >= first) & (start + tokens < length)
        key = load_rows(cached, is_visible, KEY, PADDED_KEY)
        value = key if IS_LATENT else load_rows(cached + KEY, is_visible, VALUE, PADDED_VALUE)
        # Where Triton sees one product feed another, it lays all warps along one side of the first, which is too short
        # for them here, and so repeats work. Scaling the two apart, and masking in a branch, keep it from seeing that.
        scores = _product(query, key.T, tl.zeros_like(totals), TRANSPOSED) * (scale * LOG2_E)
        if ROPE:
            rope_key = load_rows(cached + KEY, is_visible, ROPE, PADDED_ROPE)
            scores += _product(rope_query, rope_key.T, tl.zeros_like(totals), TRANSPOSED) * (scale * LOG2_E)
        if (start < first) | (start + TILE_TOKENS > length):
            scores = tl.where(is_visible[None, :], scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        decay = tl.exp2(maximum - new_maximum)[:, None]
        weights = tl.exp2(scores - new_maximum[:, None])
        totals = totals * decay + weights
        weighted = _product(weights.to(value.dtype), value, weighted * decay, TRANSPOSED)
        maximum = new_maximum

    total = tl.sum(totals, 1)
    results = split * HEADS + heads
    store_rows(partials + results * VALUE, is_head, weighted * (1 / total)[:, None], VALUE)
    tl.store(lse + results, maximum + tl.log2(total), mask=is_head)


@triton.jit(do_not_specialize=["row_splits"])
def merge_splits_kernel(
    partials: tl.tensor,
    lse: tl.tensor,
    spans: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    shuffled: tl.tuple,
    out_row_stride: tl.tensor,
    out_head_stride: tl.tensor,
    row_splits: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SHUFFLES: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    head, row = tl.program_id(1), tl.program_id(2)
    columns = tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    if spans is None:
        begin, end = row * row_splits, (row + 1) * row_splits
    else:
        begin, end = tl.load(spans + 2 * row), tl.load(spans + 2 * row + 1)
    # The sink is a split whose output is zeros. Without one that split weighs nothing, unless it is the row's only one.
    maximum = tl.full([], LOWEST, tl.float32)
    if sinks is not None:
        maximum = tl.maximum(maximum, tl.load(sinks + head).to(tl.float32) * LOG2_E)
    total = tl.full([], 1, tl.float32)
    merged = tl.zeros([TILE_COLUMNS], tl.float32)
    for start in range(begin, end, TILE_SPLITS):
        splits = start + tl.arange(0, TILE_SPLITS)[:, None]
        results = splits * HEADS + head
        logs = tl.load(lse + results, mask=splits < end, other=float("-inf"))
        is_wanted = (splits < end) & (columns[None, :] < WIDTH)
        partial = tl.load(partials + results * WIDTH + columns[None, :], mask=is_wanted, other=0.0)
        new_maximum = tl.maximum(maximum, tl.max(logs))
        decay, weights = tl.exp2(maximum - new_maximum), tl.exp2(logs - new_maximum)
        total = total * decay + tl.sum(weights)
        merged = merged * decay + tl.sum(weights * partial, 0)
        maximum = new_maximum
    target = out + row * out_row_stride + head * out_head_stride + columns
    tl.store(target, (merged / total).to(out.dtype.element_ty), mask=columns < WIDTH)
    if SHUFFLES:
        first = head * WIDTH + tl.program_id(0) * TILE_COLUMNS
        store_inputs(shuffled, row, True, first, (head + 1) * WIDTH, (merged / total)[None, :])


def merge_splits(
    gpu: Gpu,
    partials: torch.Tensor,
    lse: torch.Tensor,
    spans: torch.Tensor | None,
    sinks: torch.Tensor | None,
    out: torch.Tensor,
    shuffled: Inputs | None = None,
) -> None:
    """Without `spans`, all rows have as many splits."""
    rows, heads, width = out.shape
    least_columns = shuffled.STEP.value if shuffled and shuffled.sums is not None else 16  # a sum needs its step
    splits = min(padded(len(partials) // rows), MERGE_ELEMENTS // least_columns)
    columns = min(padded(width), MERGE_ELEMENTS // splits)
    gpu.launch(
        merge_splits_kernel,
        (triton.cdiv(width, columns), heads, rows),
        *(partials, lse, spans, sinks, out, shuffled),
        *(*out.stride()[:2], len(partials) // rows),
        HEADS=heads,
        WIDTH=width,
        SHUFFLES=shuffled is not None,
        TILE_SPLITS=splits,
        TILE_COLUMNS=columns,
        num_warps=4,
        num_stages=1,
    )


class TritonDecoder(Decoder):
    def __init__(self, shape: Shape, metadata: DecodeMetadata, tile: DecodeTile | None = None) -> None:
        super().__init__(shape, metadata)
        self.tile = tile = tile or decode_tile(self.gpu.capability, shape)
        self.head_tiles = shape.kv_heads * triton.cdiv(shape.heads // shape.kv_heads, tile.heads)
        max_tiles = metadata.max_blocks * BLOCK_SIZE // tile.tokens
        if shape.window:
            max_tiles = min(max_tiles, triton.cdiv(shape.window, tile.tokens) + 1)
        one_wave = self.gpu.multiprocessors * tile.resident // self.head_tiles
        self.max_splits = min(max(one_wave, 2 * metadata.rows), max_tiles * metadata.rows)

        device = self.gpu.device
        self.partials = torch.empty(self.max_splits, shape.heads, shape.value_width, dtype=torch.float32, device=device)
        self.lse = torch.empty(self.max_splits, shape.heads, dtype=torch.float32, device=device)
        self.spans = torch.empty(metadata.rows, 2, dtype=torch.int32, device=device)

    def __call__(
        self,
        queries: torch.Tensor,
        kv_cache: torch.Tensor,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
        shuffled: Inputs | None = None,
    ) -> None:
        """`shuffled` gets the result too. Its layout must take blocks as wide as a head."""
        self._attend(queries, kv_cache)
        merge_splits(self.gpu, self.partials, self.lse, self.spans, sinks, out, shuffled)

    def _attend(self, queries: torch.Tensor, kv_cache: torch.Tensor) -> None:
        shape, metadata, tile = self.shape, self.metadata, self.tile
        rope = shape.rope if isinstance(shape, LatentShape) else 0
        self.gpu.launch(
            attend_splits_kernel,
            (self.head_tiles, self.max_splits),
            *(queries, kv_cache, metadata.block_tables, metadata.seq_lens, self.partials, self.lse, self.spans),
            *queries.stride()[:2],
            *(kv_cache.stride(0), kv_cache.stride(2)),
            *(metadata.rows, metadata.max_blocks, shape.window or metadata.max_blocks * BLOCK_SIZE, float(shape.scale)),
            HEADS=shape.heads,
            GROUP=shape.heads // shape.kv_heads,
            KEY=shape.key_width - rope,
            ROPE=rope,
            VALUE=shape.value_width,
            IS_LATENT=isinstance(shape, LatentShape),
            BLOCK_TOKENS=BLOCK_SIZE,
            TOKEN_STRIDE=kv_cache.stride(1),
            PADDED_ROWS=max(padded(metadata.rows), 32),  # so that all small batches share one compilation
            PADDED_KEY=padded(shape.key_width - rope),
            PADDED_ROPE=padded(rope),
            PADDED_VALUE=padded(shape.value_width),
            TILE_HEADS=tile.heads,
            TILE_TOKENS=tile.tokens,
            TRANSPOSED=tile.is_transposed,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=255,  # or the assembler would spill a few to fit more programs than `tile.resident`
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
    maximum = tl.full([TILE_QUERIES], LOWEST, tl.float32)
    if sinks is not None:
        maximum = tl.maximum(maximum, tl.load(sinks + head).to(tl.float32) * LOG2_E)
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
            new_maximum = tl.maximum(maximum, tl.max(scores, 1) * (scale * LOG2_E))
            decay = tl.exp2(maximum - new_maximum)
            weights = tl.exp2(scores * (scale * LOG2_E) - new_maximum[:, None])
            total = total * decay + tl.sum(weights, 1)
            value = load_rows(values + far * value_stride + offsets * value_stride, exists, VALUE, PADDED_VALUE)
            weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None])
            maximum = new_maximum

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

    def decoder(self, shape: Shape, metadata: DecodeMetadata) -> Decoder:
        return TritonDecoder(shape, metadata)
