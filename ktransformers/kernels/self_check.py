"""Compares a fast path with its reference on the user's machine, and falls back if it is wrong.

A check is a function that raises unless all is well. Loading runs them, and so does `doctor`, which has to work on a
broken installation. That is why this module imports no other library.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, TypeVar

from ktransformers.errors import KTransformersError, first_line, warn
from ktransformers.kernels.gpu_faults import check_gpus, reporting_gpu_faults

if TYPE_CHECKING:
    from torch import Tensor

Measure = Literal["whole", "worst row", "median row"]
_T = TypeVar("_T")
_Name = TypeVar("_Name", bound=str)


class MismatchError(KTransformersError):
    """A fast path's result differs from its reference's."""


def require_close(what: str, actual: "Tensor", expected: "Tensor", tolerance: float, of: Measure = "whole") -> None:
    """Bounds the norm of the difference, relative to that of `expected`. A NaN or an infinity in either one fails."""
    actual, expected = (tensor.detach().cpu().double() for tensor in (actual, expected))
    dim = None if of == "whole" else -1
    differences = (actual - expected).norm(dim=dim)
    errors = (differences / expected.norm(dim=dim)).masked_fill(differences == 0, 0)
    error = float(errors.median() if of == "median row" and differences.isfinite().all() else errors.max())
    if not error <= tolerance:
        raise MismatchError(f"{what} differs from the reference by {error:.2g}, where {tolerance:.2g} is allowed")


def attempt(check: Callable[[], _T], fatal: tuple[type[Exception], ...] = ()) -> tuple[_T | None, str | None]:
    """What `check` returns, or else why it failed. `fatal` errors are not its fault, and are raised.

    A caller that would fall back must count `FatalGpuError` among them.
    """
    try:
        with reporting_gpu_faults():
            return check(), None
    except Exception as error:  # loaders, compilers and drivers raise all kinds
        if isinstance(error, fatal) and not isinstance(error, MismatchError):
            raise
        return None, _reason(error)


def first_passing(
    candidates: Iterable[_Name],
    check: Callable[[_Name], _T],
    *,
    fallback: _Name,
    problem: str,
    outcome: str,
    is_required: bool = False,
) -> tuple[_Name, _T | None]:
    """The first candidate that passes, and what its check returned. If there is none, `fallback` and None.

    All failures make one warning: `problem` and the reason for each, and then `outcome`. In those two, "{}" stands for
    the candidate that failed and for the one chosen. If the user asked for a candidate by name, its failure is raised.
    So is one that has killed a GPU's context, since no other candidate could run then.
    """
    chosen, result, failures = fallback, None, []
    for name in candidates:
        try:
            chosen, result = name, check(name)
            break
        except Exception as error:
            check_gpus(error)
            failures.append(f"{problem.replace('{}', name)}: {_reason(error).rstrip('.')}")
            if is_required:
                raise KTransformersError(failures[0]) from error
    if failures:
        warn(f"{'; '.join(failures)}. {outcome.replace('{}', chosen)}")
    return chosen, result


def _reason(error: Exception) -> str:
    if isinstance(error, KTransformersError):
        return str(error)
    while isinstance(error.__cause__, Exception):  # Triton wraps the cause in excerpts of source
        error = error.__cause__
    return f"{type(error).__name__}: {first_line(error)}"
