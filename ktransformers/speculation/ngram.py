"""N-gram drafts (prompt lookup): what followed the last time that the sequence ended as it does now."""

import sys
from collections.abc import Sequence

_LONGEST_SEARCH = 64  # tokens. A match that goes on grows past this by itself.
_PASSAGE = 8  # tokens of a match that show a passage being copied
_LONGEST_EDIT = 32  # tokens of it that may be left out or replaced, before the copy goes on
_RESUMED_BONUS = 3  # a match that takes such a copy up again is as good as one that is this much longer


class NgramMatcher:
    """Follows the longest earlier match of a sequence's end. It searches only when a token breaks that match.

    The tokens are the characters of a string, so `rfind` does the search and there is no index to build or to hold.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = list(tokens)
        self._text = "".join(map(_character, tokens))
        self._length = 0  # of the match; 0 if there is none
        self._bonus = 0
        self._source = 0  # the place of the token that followed it
        self._broken_off = 0  # the place up to which a passage was last copied
        self._search()

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def strength(self) -> int:
        """How far the match can be trusted, as a length in tokens."""
        return self._length + self._bonus

    def append(self, token: int) -> bool:
        """Returns whether a draft would have begun with that token."""
        is_hit = self._length > 0 and self._tokens[self._source] == token
        self._tokens.append(token)
        self._text += _character(token)
        if is_hit:
            self._length += 1
            self._source += 1
        else:
            if self.strength >= _PASSAGE:
                self._broken_off = self._source
            self._search()
        return is_hit

    def draft(self, count: int) -> list[int]:
        """A match that runs into the sequence's end is a loop, and goes round again."""
        if not self._length or not count:
            return []
        found = self._tokens[self._source : self._source + count]
        return (found * -(-count // len(found)))[:count]

    def _search(self) -> None:
        """Of equally long matches, it takes the one that goes on after an edit, or else the latest."""
        text, end, length = self._text, len(self._text) - 1, 0
        while length < _LONGEST_SEARCH and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = self._source = start + length
        self._length, self._bonus = length, 0
        if length and self._broken_off:
            near = max(self._broken_off - length, 0), min(self._broken_off + _LONGEST_EDIT, len(text) - 1)
            if (start := text.find(text[-length:], *near)) >= 0:
                self._source, self._bonus = start + length, _RESUMED_BONUS


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)
