"""The harness of the load-time checks."""

import subprocess
import sys
from math import inf, nan

import pytest
import torch

from ktransformers.errors import KTransformersError, KTransformersWarning
from ktransformers.kernels.self_check import MismatchError, attempt, first_passing, require_close

MEASURES = ["whole", "worst row", "median row"]
EXPECTED = torch.tensor([[3.0, 4.0], [6.0, 8.0], [0.0, 10.0]])  # norms of 5, 10 and 10, and 15 in all


@pytest.mark.parametrize(("of", "error"), [("whole", 5 / 15), ("worst row", 4 / 5), ("median row", 3 / 10)])
def test_each_measure_passes_up_to_its_tolerance(of, error):
    actual = EXPECTED + torch.tensor([[4.0, 0.0], [0.0, 3.0], [0.0, 0.0]])
    require_close("it", actual, EXPECTED, error * 1.001, of)
    with pytest.raises(MismatchError, match=f"it differs from the reference by {error:.2g}, where"):
        require_close("it", actual, EXPECTED, error * 0.999, of)


@pytest.mark.parametrize("of", MEASURES)
@pytest.mark.parametrize("value", [nan, inf])
def test_one_value_that_is_not_finite_fails(of, value):
    spoiled = EXPECTED.clone()
    spoiled[1, 0] = value
    for actual, expected in ((spoiled, EXPECTED), (EXPECTED, spoiled), (spoiled, spoiled)):
        with pytest.raises(MismatchError):
            require_close("it", actual, expected, 1e6, of)


@pytest.mark.parametrize("of", MEASURES)
def test_zeros_match_only_zeros(of):
    require_close("it", 0 * EXPECTED, 0 * EXPECTED, 0, of)
    with pytest.raises(MismatchError):
        require_close("it", 1e-9 * EXPECTED, 0 * EXPECTED, 1e6, of)


def check(name):
    if name == "wrong":
        require_close("its sum", 2 * EXPECTED, EXPECTED, 0.5)
    if name == "crashing":
        raise RuntimeError("an excerpt of source") from OSError("no compiler.\nAnd much more")
    if name == "refusing":
        raise KTransformersError("it is not installed")
    return name.upper()


def test_an_attempt_gives_the_result_or_the_root_cause():
    assert attempt(lambda: check("right")) == ("RIGHT", None)
    assert attempt(lambda: check("crashing")) == (None, "OSError: no compiler.")
    assert attempt(lambda: check("refusing")) == (None, "it is not installed")


def test_a_fatal_error_is_raised_but_a_mismatch_never_is():
    with pytest.raises(KTransformersError, match="not installed"):
        attempt(lambda: check("refusing"), fatal=(KTransformersError,))
    assert "its sum differs" in attempt(lambda: check("wrong"), fatal=(KTransformersError,))[1]


def choose(*candidates, **options):
    return first_passing(candidates, check, fallback="plain", problem="{} fails", outcome="Using {}.", **options)


def test_candidates_after_the_first_that_passes_are_not_tried(recwarn):
    assert (choose("right", "crashing"), choose(), len(recwarn)) == (("right", "RIGHT"), ("plain", None), 0)


@pytest.mark.parametrize(("rest", "chosen"), [(["right"], ("right", "RIGHT")), ([], ("plain", None))])
def test_all_failures_make_one_warning(rest, chosen):
    with pytest.warns(KTransformersWarning) as warnings:
        assert choose("refusing", "crashing", *rest) == chosen
    reasons = "refusing fails: it is not installed; crashing fails: OSError: no compiler"
    assert [str(warning.message) for warning in warnings] == [f"{reasons}. Using {chosen[0]}."]


def test_what_was_asked_for_by_name_raises_with_its_cause():
    with pytest.raises(KTransformersError, match="crashing fails: OSError") as raised:
        choose("crashing", "right", is_required=True)
    assert isinstance(raised.value.__cause__, RuntimeError)


def test_it_imports_without_torch_and_numpy():
    code = "import sys; sys.modules.update(torch=None, numpy=None); import ktransformers.kernels.self_check"
    subprocess.run([sys.executable, "-c", code], check=True)
