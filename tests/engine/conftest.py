from functools import cache

import pytest

from ktransformers import load
from tests.support import tiny

KINDS = {
    "paged": ("qwen3_moe", {}, {}),
    "modules": ("qwen3_moe", {}, {"fuse": False}),
    "recurrent": ("qwen3_next", {}, {}),
    "sliding": ("gpt_oss", {"sliding_window": 8}, {"fuse": False}),
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Ours and the stock one, of a kind. Drafts would make the steps depend on their timing, so it has none."""

    @cache
    def make(kind):
        model_type, overrides, options = KINDS[kind]
        saved = tiny.saved(model_type, tmp_path_factory.mktemp(kind), with_tokenizer=True, **overrides)
        return load(saved.folder, speculation="off", **options)[0], saved.stock

    return make
