"""Reasoning as an opaque string, for clients that send back only that. It is encoded, not encrypted."""

import base64

_MARK = "ktransformers:"


def sealed(reasoning: str) -> str:
    return _MARK + base64.b64encode(reasoning.encode()).decode()


def unsealed(seal: str) -> str:
    """Empty if it is another server's, as when a conversation began there."""
    try:
        return base64.b64decode(seal.removeprefix(_MARK), validate=True).decode() if seal.startswith(_MARK) else ""
    except ValueError:
        return ""
