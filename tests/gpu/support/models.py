"""Tiny models on the GPU, beside the stock ones on the CPU."""

import torch
from transformers import DynamicCache

from ktransformers import load_config, optimize_and_load_gguf
from ktransformers.compat import CACHE_KEYWORD
from tests.support import tiny

BF16_ERROR = 0.03  # of logits, as `tiny.relative_error` measures it
SMALL = {"num_hidden_layers": 2}


def saved_in_bf16(config, folder):
    """With weights that the GPU holds exactly, though the file's type is fp32."""
    stock = tiny.stock(config)
    for parameter in stock.parameters():
        parameter.data = parameter.data.bfloat16().float()
    stock.save_pretrained(folder)
    return tiny.Saved(stock, folder)


def loaded(saved, rules=None, weights=None, **options):
    return optimize_and_load_gguf(tiny.empty(load_config(saved.folder)), rules, weights, threads=2, **options)


@torch.no_grad()
def in_pieces(model, ids, sizes, cache=None, mask=None):
    """The logits of all tokens, fed in pieces of those sizes. `mask` covers the cached tokens too."""
    cache = DynamicCache(config=model.config) if cache is None else cache
    logits = []
    for piece in ids.split(sizes, dim=1):
        inputs = {CACHE_KEYWORD: cache}
        if mask is not None:
            seen = mask[:, : cache.get_seq_length() + piece.shape[1]].to(model.device)
            inputs |= {"attention_mask": seen, "position_ids": (seen.cumsum(1) - 1).clamp(min=0)[:, -piece.shape[1] :]}
        logits.append(model(piece.to(model.device), use_cache=True, **inputs).logits.cpu().float())
    return torch.cat(logits, dim=1)


def assert_close(actual, expected):
    """All but a few positions, which may have a routing near-tie."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < BF16_ERROR and (errors < 2 * BF16_ERROR).float().mean() > 0.6, errors


def assert_matches(model, stock, sizes=(20, 1, 1, 1), batch=1):
    """Prefill and decode are judged apart, or one would hide the other's errors."""
    ids = tiny.ids(sum(sizes), batch)
    actual, expected = in_pieces(model, ids, list(sizes)), tiny.logits(stock, ids)
    is_decoded = torch.tensor([size == 1 for size in sizes for _ in range(size)])
    for positions in (is_decoded, ~is_decoded):
        if positions.any():
            assert_close(actual[:, positions], expected[:, positions])
    return actual
