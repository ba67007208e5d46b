"""The decode steps of one call of `generate`: each is one native call or graph, and may verify a draft too."""

import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from transformers import Cache

from ktransformers.runtime.cpu_program import CpuProgram
from ktransformers.runtime.forward_batch import BatchEntry, ForwardBatch
from ktransformers.runtime.gpu_model import GpuModel
from ktransformers.runtime.kv_cache.cursor import CacheCursor
from ktransformers.runtime.kv_cache.spec import MAX_DECODE_TOKENS
from ktransformers.speculation.speculator import DraftState, Speculator

WholeModel = CpuProgram | GpuModel


class DecodeSteps:
    """It takes one token of each sequence at a time. Its caller cannot tell whether that was drafted."""

    def __init__(self, program: WholeModel, cache: Cache, padding: Sequence[int], positions: list[int]) -> None:
        """`positions` are those of each sequence's next token."""
        specs = program.specs, program.specs_by_group
        self.cursor = cursor = CacheCursor(cache, *specs, padding, program.gpu_pools, program.turn)
        self._program, self._padding = program, padding
        self._offsets = [position - cursor.length for position in positions]
        self._caches: Any = None
        self._bind()

    @property
    def position(self) -> int:
        """The highest of the next tokens'."""
        return self.cursor.length + max(self._offsets)

    def logits_after(self, tokens: list[int], most_drafted: float) -> torch.Tensor:
        """[sequences, vocabulary]. Moves the cursor over those tokens."""
        logits = self._run(tokens, 1)[1]
        self.cursor.length += 1
        return torch.from_numpy(logits)

    def _run(self, ids: list[int], new: int) -> tuple[np.ndarray, np.ndarray]:
        """The hidden states and the logits of so many tokens of each sequence, from the cursor on."""
        if moves := not self.cursor.has_room(new):
            self._caches = None  # or all of the old memory would stay while it is copied
        past_slots, length = self.cursor.prepare(new), self.cursor.length
        if moves:
            self._bind()
        for entry in self._batch.entries:
            entry.num_cached, entry.num_new, entry.past_slots = length, new, past_slots
        positions = [offset + token for offset in self._offsets for token in range(length, length + new)]
        hidden, logits = self._program.run_tokens(self._batch, ids, self._caches, positions)
        assert logits is not None
        return hidden, logits

    def _bind(self) -> None:
        self._caches = self._program.bind(self.cursor.sequences[0])
        pairs = zip(self.cursor.sequences, self._padding, strict=True)
        self._batch = ForwardBatch([BatchEntry(each, 0, 1, padding=padding, expanded=()) for each, padding in pairs])


class SpeculativeSteps(DecodeSteps):
    """For a single sequence. The logits of a draft's tokens wait here until the caller has chosen those very tokens."""

    def __init__(
        self,
        program: WholeModel,
        cache: Cache,
        padding: Sequence[int],
        positions: list[int],
        speculator: Speculator,
        state: DraftState,
        hidden: torch.Tensor | None,
    ) -> None:
        """`state` has the prompt, and `hidden` the states of its last tokens, if the speculator still needs them."""
        super().__init__(program, cache, padding, positions)
        prompt = cast(list[int], state.tokens)
        self._speculator, self._tokens, self._state = speculator, prompt, state
        self._hidden = None if hidden is None else hidden[max(0, len(hidden) - len(prompt)) :]  # embeddings have no ids
        self._taken = 0 if self._hidden is None else len(self._hidden)  # of the last pass's rows
        self._logits = np.empty((0, 0), np.float32)
        self._most_drafted = self.cursor.most_past or MAX_DECODE_TOKENS

    def logits_after(self, tokens: list[int], most_drafted: float) -> torch.Tensor:
        self._tokens += tokens
        if self._state.draft[self._taken - 1 : self._taken] != tokens:
            self._verify(int(min(most_drafted, self._most_drafted)))
        self._taken += 1
        self.cursor.length += 1
        row = self._logits[self._taken - 1 : self._taken]
        return torch.from_numpy(row if len(self._logits) == 1 else row.copy())  # the caller may keep it

    def _verify(self, most_drafted: int) -> None:
        """Runs the last token, with a new draft."""
        speculator, state = self._speculator, self._state
        speculator.advance(state, len(self._tokens) - 1, None if self._hidden is None else self._hidden[: self._taken])
        speculator.propose(speculator.plan({state: most_drafted}))
        start = time.perf_counter()
        hidden, self._logits = self._run([self._tokens[-1], *state.draft], 1 + len(state.draft))
        speculator.record_step([state], time.perf_counter() - start)
        self._hidden, self._taken = torch.from_numpy(hidden) if speculator.needs_hidden_states else None, 0
