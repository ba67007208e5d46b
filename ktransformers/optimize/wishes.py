"""Options that shrink to fit the machine, with a warning, where others are refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ktransformers.errors import KTransformersError, warn
from ktransformers.optimize.options import Options


@dataclass
class Wishes(Options):
    """Planning changes them."""

    flags: Mapping[str, str] = field(default_factory=dict)  # by each option that may shrink, the flag that set it


def as_wishes(options: Options, flags: Mapping[str, str]) -> Options:
    return Wishes(**vars(options), flags=flags) if flags else options


def is_wish(options: Options, name: str) -> bool:
    return isinstance(options, Wishes) and name in options.flags


def settle(options: Options, name: str, fitting: object, problem: str) -> None:
    """For an option that cannot be honoured."""
    if not isinstance(options, Wishes) or name not in options.flags:
        raise KTransformersError(problem)
    warn(f"{options.flags[name]}: {problem} Going on with {name}={fitting!r}.")
    setattr(options, name, fitting)
