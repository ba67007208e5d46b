"""Loading and generating when the driver pins only so much, as on WSL2."""

import gc
import warnings

import pytest
import torch

from ktransformers.errors import KTransformersError, KTransformersWarning
from ktransformers.kernels.cpu import select_cpu
from ktransformers.kernels.gpu.handoff import Handoff
from ktransformers.kernels.gpu.pinning import mapped_zeros, pin_all
from ktransformers.runtime.gpu_resources import calibrations
from tests.gpu.support import rig
from tests.gpu.support.models import assert_close, assert_matches, loaded
from tests.optimize.test_rules import EXPERTS, rule
from tests.support import tiny

pytestmark = pytest.mark.simulated

MB, MIB = 10**6, 2**20
DEEPSEEK, QWEN = (7168, 8), (2048, 8)  # the hidden size, and the experts that a token chooses
# The tiny model's, for 2,048 tokens. All that is pinned must leave a MiB of the quota.
MAILBOX, LAYER = 2048 * (6 * 64 + 8 * 2), 8 * 3 * 32 * 64 * 4


def load(saved, rules=None, **options):
    """The model, what each of its GPUs has chosen, and the warnings."""
    options = {"device": "cuda", "gpu_experts": 0, "max_context": 2048, "gpu_prefill_threshold": 6} | options
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KTransformersWarning)
        model = loaded(saved, rules, **options)
    return model, list(calibrations(model).values()), [str(each.message) for each in caught]


def assert_generates(model, stock, length):
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(tiny.ids(length).to(model.device), do_sample=False, **options)
    assert_close(torch.stack(out.logits, 1).cpu(), tiny.logits(stock, out.sequences.cpu())[:, length - 1 : -1])


@pytest.mark.parametrize(
    ("shape", "quota", "tokens"),
    [(DEEPSEEK, 1000 * MB, 8192), (DEEPSEEK, 500 * MB, 8192), (DEEPSEEK, 300 * MB, 2048), (QWEN, 10 * MB, 256)],
)
def test_a_real_mailbox_takes_only_its_own_size_and_leaves_room_for_steps(gpu, faults, shape, quota, tokens):
    faults.pin_quota = quota
    before = rig.pinned_bytes()
    handoff = Handoff(gpu, select_cpu(1), *shape, 8192, "blocking")
    assert handoff.max_tokens == tokens
    assert rig.pinned_bytes() - before == pytest.approx(tokens * (6 * shape[0] + 8 * shape[1]), abs=30000)
    gpu.host_zeros((MIB,), torch.int32)

    before = rig.pinned_bytes()
    del handoff
    gc.collect()
    assert before - rig.pinned_bytes() >= tokens * 6 * shape[0]


@pytest.mark.parametrize(("quota", "fits"), [(500 * MB, False), (900 * MB, False), (1000 * MB, True)])
def test_experts_are_pinned_all_or_not_at_all(two_gpus, faults, quota, fits):
    """In the second case they would fit, but leave too little."""
    memory = [(gpu, mapped_zeros((200 * MB,), torch.uint8)) for gpu in two_gpus * 2]
    faults.pin_quota = quota
    before = rig.pinned_bytes()
    assert pin_all(memory) == fits
    assert rig.pinned_bytes() - before == pytest.approx(800 * MB * fits, abs=30000)


def test_an_interruption_unpins(gpu):
    def interrupt(size):
        raise KeyboardInterrupt

    memory = mapped_zeros((MIB,), torch.uint8)
    with pytest.raises(KeyboardInterrupt):
        pin_all([(gpu, memory)], interrupt)
    assert gpu.pin(memory)  # the driver refuses to pin it twice


@pytest.mark.parametrize("threshold", [6, None])
def test_experts_that_cannot_all_be_pinned_are_streamed_from_pageable_memory(qwen, faults, threshold, launched):
    faults.pin_quota = MIB + MAILBOX + LAYER * 3 // 2
    before = rig.pinned_bytes()
    model, (found,), warned = load(qwen, gpu_prefill_threshold=threshold, refresh_gpu_experts=True)
    assert len(warned) == 1 and "the experts are not pinned." in warned[0]
    assert (found.mailbox_tokens, found.are_experts_pinned) == (2048, False)
    assert rig.pinned_bytes() - before < MAILBOX + LAYER // 3
    if threshold:
        launched.clear()
        assert_generates(model, qwen.stock, threshold)
        assert launched["product_kernel"]


@pytest.mark.full(but=["True-auto"])
@pytest.mark.parametrize("handoff", ["auto", "callbacks", "blocking"])
@pytest.mark.parametrize("fuse", [True, False])
def test_a_small_mailbox_takes_a_prompt_in_rounds(qwen, faults, fuse, handoff, launched):
    faults.pin_quota = MIB + 5000
    model, (found,), warned = load(qwen, gpu_experts=2, gpu_prefill_threshold=100, fuse=fuse, handoff=handoff)
    assert len(warned) == 1 and "only 8 tokens at a time" in warned[0]
    assert found.mailbox_tokens == 8
    launched.clear()
    assert_matches(model, qwen.stock, (9,))
    assert launched["post_kernel"] == 2 * 2
    assert_generates(model, qwen.stock, 9)


def test_without_pinned_memory_loading_fails_before_any_weight_is_read(qwen, faults, no_reads):
    faults.pin_quota = 0
    with pytest.raises(KTransformersError, match=r'will not pin.*device="cpu"'):
        load(qwen)


def test_a_driver_that_cannot_pin_in_place_gets_a_small_mailbox(gpu, qwen, monkeypatch):
    monkeypatch.setattr(type(gpu), "pin", lambda *_: False)
    model, (found,), warned = load(qwen)
    assert found.mailbox_tokens == 16 and len(warned) == 1
    assert_generates(model, qwen.stock, 20)


def test_both_gpus_get_their_mailboxes_before_either_pins_an_expert(two_gpus, qwen, rules, faults):
    text = rule("name: 'experts$'", EXPERTS) + rule("name: ^model$", "default", "transfer_map: {1: 'cuda:1'}")
    faults.pin_quota = MIB + 2 * MAILBOX + LAYER * 3 // 2
    model, found, warned = load(qwen, rules(text))
    assert [(each.mailbox_tokens, each.are_experts_pinned) for each in found] == [(2048, False)] * 2
    assert len(warned) == 1
    assert_generates(model, qwen.stock, 5)


@pytest.mark.full
def test_a_second_model_makes_do_with_what_the_first_has_left(qwen, faults):
    faults.pin_quota = MIB + MAILBOX + 2 * LAYER + MAILBOX // 4
    first, (found,), warned = load(qwen)
    assert found.are_experts_pinned and not warned
    second, (found,), warned = load(qwen)
    assert found.mailbox_tokens < 2048 and len(warned) == 1
    for model in (first, second):
        assert_generates(model, qwen.stock, 6)

    del first, second, model
    gc.collect()
    assert not load(qwen)[2]
