"""What a load must end in when a GPU fails it: one warning, and a model that answers as the stock one does."""

import gc
import re
import warnings
from contextlib import contextmanager

import torch

from ktransformers.errors import KTransformersWarning
from tests.gpu.support import rig
from tests.gpu.support.models import assert_close, loaded
from tests.support import tiny


def drop_contexts():
    gc.collect()  # unpinning an earlier test's memory would make one
    rig.reset()


@contextmanager
def one_warning(pattern):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KTransformersWarning)
        warnings.filterwarnings("ignore", "threads=2 is more")
        yield
    messages = [str(each.message) for each in caught if issubclass(each.category, UserWarning)]
    assert len(messages) == 1 and re.search(pattern, messages[0]), messages


def assert_generates(model, stock):
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(tiny.ids(6).to(model.device), **settings)
    assert_close(torch.stack(output.logits, 1).cpu(), tiny.logits(stock, output.sequences.cpu())[:, 5:-1])


def assert_runs_on_the_cpu(saved, cause, **options):
    with one_warning(f"{cause}.* Everything runs on the CPU.$"):
        model = loaded(saved, **options)
    assert model.device.type == "cpu"
    assert torch.equal(*(each.generate(tiny.ids(6), max_new_tokens=4) for each in (model, saved.stock)))
