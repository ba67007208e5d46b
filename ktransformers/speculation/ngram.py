"""N-gram drafts (prompt lookup): what followed the last time that the sequence ended as it does now."""

import sys
from collections.abc import Sequence

_LONGEST_SEARCH = 64  # tokens. A match that goes on grows past this by itself.


class NgramMatcher:
    """Follows the longest earlier match of a sequence's end. It searches only when a token breaks that match.

    The tokens are the characters of a string, so `rfind` does the search and there is no index to build or to hold.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = list(tokens)
        self._text = "".join(map(_character, tokens))
        self.length = 0  # of the match; 0 if there is none
        self._source = 0  # the place of the token that followed it
        self._search(_LONGEST_SEARCH)

    def __len__(self) -> int:
        return len(self._tokens)

    def append(self, token: int) -> bool:
        """Returns whether a draft would have begun with that token."""
        is_hit = self.length > 0 and self._tokens[self._source] == token
        self._tokens.append(token)
        self._text += _character(token)
        if is_hit:
            self.length += 1
            self._source += 1
        else:
            self._search(min(self.length + 1, _LONGEST_SEARCH))
        return is_hit

    def draft(self, count: int) -> list[int]:
        """A match that runs into the sequence's end is a loop, and goes round again."""
        if not self.length or not count:
            return []
        found = self._tokens[self._source : self._source + count]
        return (found * -(-count // len(found)))[:count]

    def _search(self, longest: int) -> None:
        """Of equally long matches, it takes the latest."""
        text, end = self._text, len(self._text) - 1
        self.length = 0
        while self.length < longest and (start := text.rfind(text[-self.length - 1 :], 0, end)) >= 0:
            self.length += 1
            end = self._source = start + self.length


def _character(token: int) -> str:
    return chr(token % sys.maxunicode)
