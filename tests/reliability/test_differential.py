"""Features in random combinations, against one cold pass of the stock model."""

import copy
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st
from transformers import DynamicCache

from ktransformers.compat import CACHE_KEYWORD, HAS_COMPRESSED_CACHE
from ktransformers.engine.scheduler import Scheduler
from ktransformers.runtime import cpu_program
from ktransformers.runtime.kv_cache.adapter import is_croppable, is_plain
from tests.reliability.thresholds import THRESHOLDS, edges, lengths
from tests.support import blocks, tiny, topologies
from tests.support.engine import finish, prompt, start
from tests.support.specimens import FORMATS, VARIANTS, assert_answer_within, assert_within

# Latent, sliding-window, recurrent and plain grouped-query attention.
IN_CI = ("deepseek_v3", "gpt_oss", "qwen3_next", "qwen3_moe")
NODES = [["0-7"], ["0-3", "4-7"], ["0", "1-4", "5-7"]]
LONGEST_PIECE = 256


@dataclass(frozen=True)
class Setup:
    format: str = "fp32"
    tier: str = "native"  # a number is a layer whose attention has a hook, and so runs as modules between native ones
    threads: int = 1
    nodes: int = 1
    isa: str = blocks.ISAS[0]
    implementation: str | None = None
    native_chunk: int = cpu_program.CHUNK_TOKENS


setups = st.builds(
    Setup,
    format=st.just("fp32") | st.sampled_from(FORMATS),  # it shows the smallest faults
    tier=st.sampled_from(["native", "modules"]) | st.just("native") | st.sampled_from(["0", "1", "2", "reference"]),
    threads=st.sampled_from([1, 2, 3, 5]),
    nodes=st.integers(1, len(NODES)),
    isa=st.sampled_from(blocks.ISAS),
    implementation=st.sampled_from([None, "eager"]),
    native_chunk=st.just(cpu_program.CHUNK_TOKENS) | lengths(128),
)


@contextmanager
def loaded(specimen, setup, folder):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setenv("KTRANSFORMERS_ISA", setup.isa)
        patch.setattr(cpu_program, "CHUNK_TOKENS", setup.native_chunk)
        topologies.describe(patch, folder / str(setup.nodes), NODES[setup.nodes - 1])
        rules = "reference" if setup.tier == "reference" else None
        model = specimen.load(rules, setup.implementation, fuse=setup.tier != "modules", threads=setup.threads)
        if setup.tier.isdigit():
            layer = model.model.layers[int(setup.tier)]
            getattr(layer, "self_attn", layer).register_forward_hook(lambda *_: None)
        yield model


class Session:
    """Rows of tokens, padded on the left, that go through one cache in pieces. `check` judges all the logits."""

    def __init__(self, model, specimen, padding):
        self.model, self.specimen = model, specimen
        self.cache = DynamicCache(config=model.config)
        self.padding = torch.tensor(padding)
        self.ids = torch.empty(len(padding), 0, dtype=torch.long)
        self.logits = torch.empty(len(padding), 0, tiny.VOCABULARY)
        self.is_computed = torch.empty(0, dtype=torch.bool)
        self.random = torch.Generator().manual_seed(0)

    def fork(self, cache):
        other = copy.copy(self)
        other.cache = cache
        return other

    def feed(self, count, wanted=0, model=None, **options):
        if self.ids.shape[1] < self.padding.max() and not all(map(is_plain, self.cache.layers)):
            count = max(count, 2)  # stock recurrent layers never take a single token for padding
        new = torch.randint(3, tiny.VOCABULARY, (len(self.ids), count), generator=self.random)
        self.ids = torch.cat([self.ids, new], dim=1)
        if self.padding.any():
            positions = torch.arange(self.ids.shape[1]) - self.padding[:, None]
            options |= {"attention_mask": (positions >= 0).long(), "position_ids": positions.clamp(min=0)[:, -count:]}
        options |= {CACHE_KEYWORD: self.cache, "use_cache": True, "logits_to_keep": wanted}
        logits = (model or self.model)(new, **options).logits
        skipped = count - min(wanted or count, count)
        self.logits = torch.cat([self.logits, torch.nn.functional.pad(logits, (0, 0, skipped, 0))], dim=1)
        self.is_computed = torch.cat([self.is_computed, torch.arange(count) >= skipped])

    def crop(self, count):
        if all(map(is_croppable, self.cache.layers)) and (count := min(count, self.ids.shape[1])):
            self.cache.crop(-count)
            self.ids, self.logits = self.ids[:, :-count], self.logits[:, :-count]
            self.is_computed = self.is_computed[:-count]

    def reorder(self, seed):
        """As beam search does."""
        if self.ids.shape[1]:
            rows = torch.randint(len(self.ids), (len(self.ids),), generator=torch.Generator().manual_seed(seed))
            self.cache.reorder_cache(rows)
            self.ids, self.logits, self.padding = self.ids[rows], self.logits[rows], self.padding[rows]

    def check(self):
        for ids, logits, padding in zip(self.ids, self.logits, self.padding, strict=True):
            if (judged := self.is_computed[padding:]).any():
                expected = tiny.logits(self.specimen.stock, ids[None, padding:])[0]
                assert_within(self.specimen.tolerance, logits[padding:][judged], expected[judged])


ACTIONS = ["prompt", "reach", "decode", "last only", "modules", "stock", "crop", "branch", "copy", "reorder"]
scripts = st.lists(st.tuples(st.sampled_from(ACTIONS), lengths(LONGEST_PIECE)), min_size=4, max_size=8)
paddings = st.just([0]) | st.lists(st.just(0) | lengths(128), min_size=1, max_size=3)


def play(model, specimen, padding, script):
    session, branches = Session(model, specimen, padding), []
    for action, size in script:
        if action == "prompt":
            session.feed(size)
        elif action == "reach":  # the total lands on the edge, or on a multiple of it
            session.feed(size - session.ids.shape[1] % size)
        elif action == "decode":
            for _ in range(3):
                session.feed(1)
        elif action == "last only":
            session.feed(size, wanted=1 + size % 3)
        elif action == "modules":
            session.feed(size, output_hidden_states=True)
        elif action == "stock":
            session.feed(size, model=specimen.stock)
        elif action == "crop":
            session.crop(size)
        elif action == "branch" and all(
            map(is_plain, session.cache.layers)
        ):  # the two share their tensors, and one writes over its end
            session.feed(2)
            shallow = copy.copy(session.cache)
            shallow.layers = [copy.copy(layer) for layer in shallow.layers]
            branches.append(session.fork(shallow))
            session.crop(size)
        elif action == "copy":
            branches.append(session)
            session = session.fork(copy.deepcopy(session.cache))
        elif action == "reorder":
            session.reorder(size)
    for each in (session, *branches):
        each.feed(1)
        each.feed(2)
        each.check()


def within_older_limits(config, setup, padding, script):
    """Without what older transformers get wrong themselves, or cannot do with our cache of a sparse model."""
    is_v4, is_qwen, left_out = config.model_type == "deepseek_v4", config.model_type == "qwen4_exp_text", set()
    # V4's compressors pool the padding, and Qwen's eager attention adds two masks, which gives NaN for it.
    if is_v4 or (is_qwen and setup.implementation == "eager"):
        padding = [0] * len(padding)
    if is_v4 or is_qwen:  # the stock cache leaves V4's entries and Qwen's positions in their old order
        left_out.add("reorder")
    if is_qwen:
        left_out |= {"modules", "stock"}
    if hasattr(config, "kv_lora_rank") and hasattr(config, "index_topk"):  # the stock attention caches expanded keys
        left_out.add("stock")
    return padding, [(action, size) for action, size in script if action not in left_out]


# Each request: how much it shares with the one before, its own tokens, and the steps until the next one comes.
traffic = st.lists(
    st.tuples(st.just(0) | lengths(LONGEST_PIECE), lengths(LONGEST_PIECE), st.sampled_from([99, 2, 0])),
    min_size=2,
    max_size=4,
)


def serve(model, specimen, chunk_size, requests):
    scheduler, answers, past = Scheduler(model, max_context=2048, chunk_size=chunk_size), [], []
    for seed, (shared, own, steps) in enumerate(requests):
        answers.append(start(scheduler, past[:shared] + prompt(own, seed), 4, logprobs=tiny.VOCABULARY))
        for _ in range(steps):
            scheduler.step()
        past = answers[-1].prompt + answers[-1].ids
    finish(scheduler)
    for answer in answers:
        assert (answer.result.error, len(answer.ids)) == (None, 4)
        assert_answer_within(specimen, answer)


@pytest.mark.parametrize("variant", [pytest.param(v, marks=() if v in IN_CI else pytest.mark.full) for v in VARIANTS])
def test_any_combination_matches_stock(variant, specimens, search, tmp_path):
    @given(setups, paddings, scripts, lengths(LONGEST_PIECE).filter(lambda size: size > 10), traffic)
    def test(setup, padding, script, chunk_size, requests):
        specimen = specimens(variant, setup.format)
        if block := getattr(specimen.stock.config, "index_block_size", 0):  # MiniMax-M3's modules count padding in
            # Older ones take positions for places in the cache, which no padding suits.
            padding = [each // block * block if HAS_COMPRESSED_CACHE else 0 for each in padding]
        if not HAS_COMPRESSED_CACHE:
            padding, script = within_older_limits(specimen.stock.config, setup, padding, script)
        with loaded(specimen, setup, tmp_path) as model:
            play(model, specimen, padding, script)
            note("The calls were right, and now comes the engine.")
            serve(model, specimen, chunk_size, requests)

    search(test, quick=3, full=7)


@pytest.mark.parametrize("most", [256, pytest.param(THRESHOLDS[-1], marks=pytest.mark.full)])
@pytest.mark.parametrize("tier", ["native", pytest.param("modules", marks=pytest.mark.full)])
@pytest.mark.parametrize("variant", ["deepseek_v3", "mixtral"])
def test_both_sides_of_every_threshold(variant, tier, most, specimens, tmp_path):
    """As the length of a prompt, of what a token or a prompt finds in the cache, and of a prompt that finds some."""
    specimen, ids = specimens(variant, "fp32"), tiny.ids(most + 40)
    expected = tiny.logits(specimen.stock, ids)
    with loaded(specimen, Setup(tier=tier, threads=2), tmp_path) as model:
        for edge in (edge for edge in edges(most) if most == 256 or edge > 257):
            for sizes in ([edge, 1, 30], [3, edge]):
                cache = {CACHE_KEYWORD: DynamicCache(config=model.config)}
                pieces = [model(piece, **cache).logits for piece in ids[:, : sum(sizes)].split(sizes, dim=1)]
                assert_within(specimen.tolerance, torch.cat(pieces, dim=1), expected[:, : sum(sizes)])
