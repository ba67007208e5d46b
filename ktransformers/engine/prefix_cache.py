"""The memory of all sequences: those that are running, and finished ones that a later prompt may start with.

Sequences that start alike share their pages. One that would write to a shared page gets a copy first.

How much of a prompt is reused shows in `cached_tokens` and in the time that it takes. So that nobody can read another's
text from that a token at a time, nothing here may depend on where inside a block two sequences part.
"""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ktransformers.engine.states import Snapshot, States
from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.runtime.kv_cache.manager import Pages

_PROMPT_TAIL = 8  # tokens at a prompt's end, which a template may rewrite once the turn is over
_MOST_KEPT = 1024  # each new prompt is compared with all of them
_MOST_SNAPSHOTS = 8  # of one sequence
_GLANCE = 16  # tokens that are compared without NumPy


@dataclass(frozen=True, eq=False)
class Owner:
    """One request, through all its pauses."""

    salt: Hashable
    prompt_length: int

    @property
    def landmarks(self) -> list[int]:
        """Where the same prompt resumes, and the next turn if it does not repeat the answer."""
        return [whole_blocks(self.prompt_length - tail) for tail in (_PROMPT_TAIL, 1)]


@dataclass(eq=False)
class Prefix:
    """The tokens of a sequence that the model has read."""

    owner: Owner
    tokens: "array[int]"
    pages: list[int]  # maybe with room for more
    cache: Any
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # by length, in order
    is_finished: bool = False  # it ends where its request's answer did


class PrefixCache:
    def __init__(self, stores: Sequence[Pages], pages: int, states: States, snapshot_bytes: int) -> None:
        self._stores, self._states, self._snapshot_bytes = stores, states, snapshot_bytes
        self._users = [0] * pages
        self._free = list(reversed(range(pages)))
        self._active: set[Prefix] = set()
        self._kept: list[Prefix] = []  # the oldest first

    def open(self, owner: Owner, tokens: "array[int]") -> tuple[Prefix, int]:
        """All of them that can be reused but the last, whose logits are needed. And how many were seen before."""
        shared = self._shared(owner, tokens)
        source = max(shared, key=lambda each: self._resumable(each, shared[each]), default=None)
        return self._fork(owner, source, shared[source] if source else 0), max(shared.values(), default=0)

    def open_empty(self, owner: Owner) -> Prefix:
        return self._fork(owner, None, 0)

    def reusable(self, owner: Owner, tokens: "array[int]") -> int:
        """How many `open` would reuse."""
        return max((self._resumable(*match) for match in self._shared(owner, tokens).items()), default=0)

    def would_fit(self, prefix: Prefix, length: int) -> bool:
        """Whether it could grow to that length, and each other active one by a page, if nothing else were kept."""
        wanted = _pages_for(length) - len(prefix.pages) + len(self._active)
        return len(self._active) == 1 or self._pages_of(self._active) + wanted <= len(self._users)

    def make_room(self, prefix: Prefix, length: int) -> bool:
        """Gives it pages of its own for the tokens up to that length. False if the active ones leave none."""
        next_page = len(prefix.tokens) // BLOCK_SIZE
        while True:
            added = max(0, _pages_for(length) - len(prefix.pages))
            is_shared = next_page < len(prefix.pages) and self._users[prefix.pages[next_page]] > 1
            if not added and not is_shared:
                return True
            shortage = added + is_shared - len(self._free)
            if self._states.token_bytes:
                shortage = added + self._pages_of(self._all()) - len(self._users)
            if shortage <= 0:
                break
            if not self._evict(shortage):
                return False
        if is_shared:
            shared, prefix.pages[next_page] = prefix.pages[next_page], self._take()
            for store in self._stores:
                store.copy(shared, prefix.pages[next_page])
            self._give_back([shared])
        prefix.pages += [self._take() for _ in range(added)]
        return True

    def snapshot(self, prefix: Prefix) -> None:
        """Lets later sequences resume from where it is now."""
        if not self._states.need_snapshots or not prefix.tokens or len(prefix.tokens) in prefix.snapshots:
            return
        prefix.snapshots[len(prefix.tokens)] = self._states.snapshot(prefix.cache)
        # Of the answer's, a next turn needs the last, or the one before if a stop string was cut off.
        in_answer = [place for place in prefix.snapshots if place > prefix.owner.prompt_length]
        for place in [place for place in in_answer if place == whole_blocks(place)][:-2]:
            del prefix.snapshots[place]
        if len(prefix.snapshots) > _MOST_SNAPSHOTS:
            _thin_out(prefix)
        while sum(each.bytes for each in self._snapshots()) > self._snapshot_bytes:
            if not self._evict(len(self._users)):
                if len(prefix.snapshots) == 1:
                    break
                _thin_out(prefix)

    def rewind(self, prefix: Prefix) -> Prefix:
        """What is sound of it after a step that failed halfway."""
        sound = self._fork(prefix.owner, prefix, len(prefix.tokens))
        self.drop(prefix)
        return sound

    def keep(self, prefix: Prefix, is_finished: bool = False) -> None:
        """Ends an active one. It takes the place of those whose whole blocks it can stand in for."""
        if not self._is_reusable(prefix):
            return self.drop(prefix)
        prefix.is_finished = is_finished
        self.snapshot(prefix)
        self._states.put_to_rest(prefix.cache)
        self._shorten(prefix, _pages_for(len(prefix.tokens)))
        for older in [each for each in self._kept if self._replaces(prefix, each)]:
            self.drop(older)
        self._active.remove(prefix)
        self._kept.append(prefix)
        if len(self._kept) > _MOST_KEPT:
            self.drop(self._kept[0])

    def drop(self, prefix: Prefix) -> None:
        self._shorten(prefix, 0)
        (self._active if prefix in self._active else self._kept).remove(prefix)

    def usage(self) -> tuple[int, int]:
        """In tokens: what the active ones take, and what is kept besides."""
        active = self._pages_of(self._active)
        taken = self._pages_of(self._all()) if self._states.token_bytes else len(self._users) - len(self._free)
        return active * BLOCK_SIZE, (taken - active) * BLOCK_SIZE

    def _all(self) -> list[Prefix]:
        return [*self._active, *self._kept]

    def _is_reusable(self, prefix: Prefix) -> bool:
        return 0 < len(prefix.tokens) <= self._states.longest_reused

    def _shared(self, owner: Owner, tokens: "array[int]") -> dict[Prefix, int]:
        sources = (each for each in self._all() if each.owner.salt == owner.salt and self._is_reusable(each))
        return {each: min(_match(each, owner, tokens), len(tokens) - 1) for each in sources}

    def _replaces(self, newer: Prefix, older: Prefix) -> bool:
        """Whatever follows the older one's blocks, or its loss would confirm a guess at the newer one's next token."""
        length = whole_blocks(len(older.tokens))
        return (
            newer.owner.salt == older.owner.salt
            and 0 < length <= common_length(older.tokens, newer.tokens)
            and self._resumable(newer, length) >= self._resumable(older, length)
        )

    def _snapshots(self) -> set[Snapshot]:
        return {snapshot for prefix in self._all() for snapshot in prefix.snapshots.values()}

    def _pages_of(self, prefixes: Iterable[Prefix]) -> int:
        """Stock caches share nothing, so where they grow, a shared page counts for each of its users."""
        if self._states.token_bytes:
            return sum(len(prefix.pages) for prefix in prefixes)
        return len(set[int]().union(*(prefix.pages for prefix in prefixes)))

    def _resumable(self, source: Prefix, length: int) -> int:
        if self._states.need_snapshots:
            return max((place for place in source.snapshots if place <= length), default=0)
        return length

    def _fork(self, owner: Owner, source: Prefix | None, most: int) -> Prefix:
        if source is None or not (length := self._resumable(source, most)):
            prefix = Prefix(owner, array("q"), [], self._states.new_cache())
        else:
            cache = self._states.resume(source.cache, length, source.snapshots.get(length))
            snapshots = {place: each for place, each in source.snapshots.items() if place <= length}
            prefix = Prefix(owner, source.tokens[:length], source.pages[: _pages_for(length)], cache, snapshots)
        for page in prefix.pages:
            self._users[page] += 1
        self._active.add(prefix)
        return prefix

    def _evict(self, pages: int) -> bool:
        """From the end of the oldest, since its start may still be of use. A stock cache is freed only whole."""
        if not self._kept:
            return False
        oldest = self._kept[0]
        if self._states.exist or pages >= len(oldest.pages):
            self.drop(oldest)
        else:
            self._shorten(oldest, len(oldest.pages) - pages)
        return True

    def _shorten(self, prefix: Prefix, pages: int) -> None:
        self._give_back(prefix.pages[pages:])
        del prefix.pages[pages:], prefix.tokens[pages * BLOCK_SIZE :]

    def _take(self) -> int:
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _give_back(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)


def common_length(first: "array[int]", second: "array[int]") -> int:
    length = min(len(first), len(second))
    for index in range(min(length, _GLANCE)):
        if first[index] != second[index]:
            return index
    if length <= _GLANCE:
        return length
    differs = np.frombuffer(first, np.int64, length) != np.frombuffer(second, np.int64, length)
    return int(differs.argmax()) or length


def whole_blocks(tokens: int) -> int:
    return tokens // BLOCK_SIZE * BLOCK_SIZE


def _match(source: Prefix, owner: Owner, tokens: "array[int]") -> int:
    """To the token only for one who knows it all: the source's own request, its prompt again, or its next turn."""
    common = common_length(source.tokens, tokens)
    is_same_prompt = common == len(tokens) == source.owner.prompt_length
    is_next_turn = source.is_finished and common == len(source.tokens)
    return common if source.owner is owner or is_same_prompt or is_next_turn else whole_blocks(common)


def _pages_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def _thin_out(prefix: Prefix) -> None:
    """Drops the one whose loss costs least, given that prompts tend to differ near their end."""
    places = [0, *prefix.snapshots]
    costs = {
        place: (place - before) * (after - place) / (places[-1] - before) ** 2
        for before, place, after in zip(places, places[1:], places[2:], strict=False)
    }
    for_next_turn = {place for place in costs if place == whole_blocks(place) >= prefix.owner.landmarks[0]}
    del prefix.snapshots[min(costs, key=lambda place: (place in for_next_turn, costs[place]))]
