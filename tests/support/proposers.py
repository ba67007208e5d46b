"""A proposer whose drafts a test decides, and which checks all that it is given."""

import torch

from ktransformers.kernels.devices import CPU
from ktransformers.runtime.kv_cache.spec import CacheSpec, PagedSpec
from tests.support import tiny

GROUP, CACHE = (CPU, 0), (0, 0)


class Oracle:
    """Drafts from the texts that it knows, but for wrong tokens at some places.

    Each of its rows holds a token and a value of the hidden state before it. It reads a sequence's tokens back from
    there, so it drafts well only if its rows come through the prefix cache, preemptions and rejected drafts.
    """

    name = "the oracle"
    cache_specs = {0: CacheSpec((PagedSpec(1, 1, 1),))}  # noqa: RUF012

    def __init__(self, texts=(), is_wrong=lambda place: False, needs_hidden_states=False):
        self.texts, self.is_wrong, self.needs_hidden_states = list(texts), is_wrong, needs_hidden_states
        self.histories = []  # that it has drafted for, each with those values

    def propose(self, requests):
        return [self._draft(request) for request in requests]

    def _draft(self, request):
        table, stop = request.cache.block_tables[GROUP], request.num_cached + len(request.tokens)
        assert len(table.blocks) * table.pool.block_size >= stop + request.count
        rows, slots = table.pool.caches[CACHE].flatten(0, 2), table.slots(0, stop + request.count)
        rows[slots[request.num_cached : stop], 0] = torch.tensor(request.tokens, dtype=torch.float32)
        if self.needs_hidden_states:
            rows[slots[request.num_cached : stop], 1] = request.hidden_states[:, 0]
        if not request.count:
            return []
        history = rows[slots[:stop], 0].long().tolist()
        self.histories.append((history, rows[slots[:stop], 1]))
        known = next((text for text in self.texts if text[:stop] == history), history + history[-request.count :])
        draft = [
            (token + self.is_wrong(place)) % (tiny.VOCABULARY - 1)
            for place, token in enumerate(known[stop : stop + request.count], stop)
        ]
        left = [] if self.needs_hidden_states else draft[:-1]
        rows[slots[stop:], 0] = torch.tensor(left + [-1] * (request.count - len(left)), dtype=torch.float32)
        return draft


def tokens_in_rows(prefix):
    """What an oracle has written into the blocks of a sequence in the prefix cache."""
    table = prefix.cache.block_tables[GROUP]
    return table.pool.caches[~0, 0].flatten(0, 2)[table.slots(0, len(prefix.tokens)), 0].long().tolist()


def untimed(scheduler):
    """Its drafts then follow from the assumed step times alone, and are the same in each run."""
    scheduler._speculator.record_step = lambda *_: None
    return scheduler
