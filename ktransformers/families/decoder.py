"""What the native decoder stack has to be told about a family's layers."""

from typing import Any


def child(module: Any, *names: str) -> Any:
    """The one that the module has, or None."""
    return next((found for name in names if (found := getattr(module, name, None)) is not None), None)
