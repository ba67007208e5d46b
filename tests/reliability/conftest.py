from functools import cache

import pytest

from tests.support.specimens import specimen


@pytest.fixture(scope="module")
def specimens(tmp_path_factory):
    return cache(
        lambda variant, kind, **options: specimen(variant, kind, tmp_path_factory.mktemp("specimen"), **options)
    )
