"""Until operators/linear.py imports it from there."""

from ktransformers.legacy.linear_base import KLinearBase

__all__ = ["KLinearBase"]
