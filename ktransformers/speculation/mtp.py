"""Drafts from the model's MTP head. Each draft token takes one native call, for all sequences together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ktransformers.families.mtp import MtpHead
from ktransformers.kernels.cpu import as_array, native
from ktransformers.kernels.devices import CPU, compute_dtype
from ktransformers.runtime.cpu_program import CpuProgram
from ktransformers.runtime.forward_batch import BatchEntry, ForwardBatch
from ktransformers.runtime.kv_cache.manager import SequenceCache
from ktransformers.runtime.kv_cache.spec import CacheId, CacheSpec
from ktransformers.runtime.program import Slice
from ktransformers.speculation.proposer import DraftRequest

_MOST_ATTENDING = 8  # rows of a sequence in a draft's pass. For more, a pass that computes no queries is cheaper.
_NEGLIGIBLE = 10.0  # a logit so far below the best adds nothing to the softmax's sum

Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class _Rows:
    """Of one sequence. Row i comes from token i, and from the hidden state of token i - 1."""

    cache: SequenceCache
    start: int
    tokens: list[int]
    hidden: Floats
    tails: dict[CacheId, torch.Tensor]  # from before the rows, and once they have run, from after them

    def split_off_last(self) -> tuple["_Rows", "_Rows"]:
        others = _Rows(self.cache, self.start, self.tokens[:-1], self.hidden[:-1], self.tails)
        return others, _Rows(
            self.cache, self.start + len(others.tokens), self.tokens[-1:], self.hidden[-1:], self.tails
        )

    def followed_by(self, token: int, hidden: Floats) -> "_Rows":
        """By a draft's token, which must not stay in the sequence's tails."""
        return _Rows(self.cache, self.start + len(self.tokens), [token], hidden[None], dict(self.tails))

    def entry(self, cache: SequenceCache, has_output: bool) -> BatchEntry:
        """No state precedes the first token, so the head was trained without a row for it, and must not see ours."""
        count = len(self.tokens)
        return BatchEntry(cache, self.start, count, [count - 1] if has_output else [], padding=1, expanded=())


@dataclass(frozen=True)
class GpuOutput:
    """The model's `lm_head`, where that is on a GPU."""

    module: nn.Module
    device: torch.device

    @torch.no_grad()
    def logits(self, hidden: Floats) -> Floats:
        return as_array(self.module(torch.from_numpy(hidden).to(self.device, compute_dtype(self.device))).cpu())


class MtpProposer:
    name = "the MTP head"
    needs_hidden_states = True
    min_probability = 0.4  # a draft ends where the head is less sure, since a row that fails costs the model's time

    def __init__(
        self, head: MtpHead, rotary: nn.Module | None, spec: CacheSpec, cpu: native.Cpu, gpu_output: GpuOutput | None
    ) -> None:
        """The head is loaded. It has an `lm_head`, unless there is a `gpu_output`."""
        if spec.paged[0].dtype == torch.float16 and not head.family.fits_fp16(head.layer):
            spec = spec.to(CPU, torch.float32)
        self._spec, self.cache_specs = spec, {0: replace(spec, states=())}
        self._head, self._gpu_output = head, gpu_output  # the programs read the head's weights in place

        self._drafting, embeddings = self._start_program(cpu)
        result = head.compose(self._drafting, rotary, embeddings)
        if head.collapse is not None:
            self._drafting.set_output(_side_by_side(self._drafting, self._drafting.hidden, result), head_input=result)
        self._drafting.make_rope_tables(rotary)
        if gpu_output is None:
            self._drafting.head(head.lm_head)

        self._caching, embeddings = self._start_program(cpu)
        self._caching.cache_rows(*head.compose_cached_rows(self._caching, rotary, embeddings), (0, 0))
        self._caching.keep_output_rows()
        self._caching.make_rope_tables(rotary)

    def propose(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in requests]
        chains, only_cached = {}, []
        for index, request in enumerate(requests):
            assert request.hidden_states is not None
            states = as_array(request.hidden_states.cpu())
            rows = _Rows(request.cache, request.num_cached, request.tokens, states, request.tails)
            if not request.count:
                only_cached.append(rows)
            elif len(rows.tokens) > _MOST_ATTENDING:
                earlier, chains[index] = rows.split_off_last()
                only_cached.append(earlier)
            else:
                chains[index] = rows
        if only_cached:
            self._run(self._caching, only_cached, has_output=False)
        while chains:
            last, chains = chains, {}
            predicted = self._predict(list(last.values()), max(requests[index].vocab_size for index in last))
            for (index, rows), hidden, logits in zip(last.items(), *predicted, strict=True):
                draft, token = drafts[index], int(logits.argmax())
                is_sure = requests[index].count > 1 and _probability(logits, token) >= self.min_probability
                if is_sure or not draft:
                    draft.append(token)
                if is_sure and len(draft) < requests[index].count:
                    chains[index] = rows.followed_by(token, hidden)
        return drafts

    def _predict(self, sequences: Sequence[_Rows], vocab_size: int) -> tuple[Floats, Floats]:
        """The head's hidden state and logits, of each sequence's last row."""
        hidden, logits = self._run(self._drafting, sequences, has_output=True, most_logits=vocab_size)
        logits = self._gpu_output.logits(hidden[:, -self._head.config.hidden_size :]) if self._gpu_output else logits
        assert logits is not None
        return hidden[:, : self._head.width], logits

    def _run(
        self, program: CpuProgram, sequences: Sequence[_Rows], has_output: bool, most_logits: int | None = None
    ) -> tuple[Floats, Floats | None]:
        """Each sequence's tails get a slot for this call."""
        slots = {
            (0, n): torch.stack(
                [rows.tails.get((0, n), torch.zeros(tail.shape, dtype=tail.dtype, device=CPU)) for rows in sequences]
            )
            for n, tail in enumerate(self._spec.states)
        }
        caches = [SequenceCache(rows.cache.block_tables, slot, states=slots) for slot, rows in enumerate(sequences)]
        batch = ForwardBatch([rows.entry(cache, has_output) for rows, cache in zip(sequences, caches, strict=True)])
        ids = [token for rows in sequences for token in rows.tokens]
        hidden = np.concatenate([rows.hidden for rows in sequences]) if sequences[1:] else sequences[0].hidden
        results = program.run_tokens(batch, ids, program.bind(caches[0]), hidden=hidden, most_logits=most_logits)
        for slot, rows in enumerate(sequences):
            rows.tails.update({key: each[slot] for key, each in slots.items()})
        return results

    def _start_program(self, cpu: native.Cpu) -> tuple[CpuProgram, Slice]:
        program = CpuProgram(cpu, self._head.width, {0: self._spec})
        program.embed(self._head.embed_tokens, 1, embeddings := program.add_register(self._head.config.hidden_size))
        return program, embeddings

    def __deepcopy__(self, memo: dict[int, object]) -> "MtpProposer":
        return self  # it keeps nothing of a sequence, and its weights never change


def _side_by_side(program: CpuProgram, streams: Slice, collapsed: Slice) -> Slice:
    """The next draft needs the one, and an output matrix on a GPU the other."""
    both = program.add_register(streams.width + collapsed.width)
    program.copy(streams, both.columns(0, streams.width))
    program.copy(collapsed, both.columns(streams.width, collapsed.width))
    return both


def _probability(logits: Floats, best: int) -> float:
    rivals = logits[logits > logits[best] - _NEGLIGIBLE]
    return 1 / float(np.exp(rivals - logits[best]).sum())
