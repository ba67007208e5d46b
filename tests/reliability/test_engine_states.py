"""The scheduler as a state machine, in a cache so small that requests evict and pause each other."""

from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ktransformers.engine.prefix_cache import _MOST_SNAPSHOTS, _thin_window, whole_blocks
from ktransformers.engine.scheduler import Scheduler
from ktransformers.kernels.gpu.attention import BLOCK_SIZE
from ktransformers.runtime.kv_cache.blocks import NO_BLOCK
from ktransformers.speculation.proposer import Speculation
from tests.reliability.thresholds import lengths
from tests.support import tiny
from tests.support.engine import finish, prompt, start
from tests.support.proposers import Oracle, tokens_in_rows, untimed
from tests.support.specimens import SPARSE, assert_answer_within

# A variant, whether its layers are fused, and one that a hook keeps to its modules.
KINDS = {
    "paged": ("qwen3_moe", True, None),
    "sliding": ("gpt_oss", False, None),
    "recurrent": ("qwen3_next", True, None),
    "paged-latent": ("deepseek_v3", True, None),
    "paged-sliding": ("gpt_oss-64", True, None),
    "modules": ("qwen3_moe", False, None),
    "modules-latent": ("deepseek_v2", False, None),
    "modules-recurrent": ("qwen3_5_moe_text", False, None),
    "mixed-recurrent": ("qwen3_5_moe_text", True, 0),
    "recurrent-qwen3.5": ("qwen3_5_moe_text", True, None),
    "recurrent-latent": ("kimi_linear", True, None),
    "mixed-kda": ("kimi_linear", True, 0),
    "mamba": ("nemotron_h", True, None),
    "modules-mamba": ("nemotron_h", False, None),
    "short-conv": ("lfm2_moe", True, None),
    "modules-short-conv": ("lfm2_moe", False, None),
    "gemma4": ("gemma4_text", True, None),
    "mixed-gemma4": ("gemma4_text", True, 0),
    "step3": ("step3p5", True, None),
    "mimo": ("mimo_v2_flash", True, None),
    "qwen3-vl": ("qwen3_vl_moe_text", True, None),
    "mixed-latent": ("deepseek_v3", True, 1),
    "mixed-sliding": ("gpt_oss-64", True, 0),
    **{variant: (variant, True, None) for variant in SPARSE},
    "modules-indexer": ("glm_moe_dsa", False, None),
    "modules-compressor": ("deepseek_v4", False, None),
    "mixed-ngrams": ("qwen4_exp_text", True, 0),
}
IN_CI = ("paged-sliding", "sliding", "recurrent")

ages = st.integers(0, 3)  # of an earlier request: 0 is the last one
sizes = lengths(2 * BLOCK_SIZE)
answer_sizes = st.sampled_from([3, 1, 9, 20])


class Traffic(RuleBasedStateMachine):
    def __init__(self, model, specimen):
        super().__init__()
        self.model, self.specimen = model, specimen
        self.answers, self.may_fail = [], set()
        self.is_sound = False  # a failure is reported once, and not again by `teardown`

    @initialize(
        blocks=st.integers(3, 8),
        chunk_size=st.sampled_from([64, 17, 63, 65, 200]),
        running=st.sampled_from([4, 2, 1]),
        has_little_room_for_snapshots=st.booleans(),
        drafts=st.sampled_from(["draft model", "MTP head", "n-grams", None]),
        size=sizes,
    )
    def open(self, blocks, chunk_size, running, has_little_room_for_snapshots, drafts, size):
        self.blocks = blocks
        self.oracle = Oracle([], lambda place: place % 7 == 0, needs_hidden_states=drafts == "MTP head")
        speculation = Speculation(drafts is not None, None if drafts in ("n-grams", None) else self.oracle)
        limits = {"max_total_tokens": blocks * BLOCK_SIZE, "chunk_size": chunk_size, "max_running": running}
        self.scheduler = untimed(Scheduler(self.model, speculation=speculation, **limits))
        self.cache = self.scheduler._cache
        if has_little_room_for_snapshots:
            self.cache._snapshot_bytes = 200_000
        self.ask(self.fresh(size), 9)

    def fresh(self, size):
        return prompt(size, len(self.answers) % 200)

    def earlier(self, age):
        return self.answers[-1 - age % len(self.answers)]

    def ask(self, tokens, max_tokens, steps=2):
        tokens = tokens[: self.scheduler.limits.context - 1]
        self.oracle.texts = [answer.prompt + answer.ids for answer in self.answers]  # it knows what is regenerated
        self.answers.append(start(self.scheduler, tokens, max_tokens, logprobs=tiny.VOCABULARY))
        self.step(steps)

    @rule(size=sizes, max_tokens=answer_sizes, steps=st.integers(0, 3))
    def submit(self, size, max_tokens, steps):
        self.ask(self.fresh(size), max_tokens, steps)

    @rule(age=ages, size=sizes, max_tokens=answer_sizes)
    def add_a_turn(self, age, size, max_tokens):
        self.ask(self.earlier(age).prompt + self.earlier(age).ids + self.fresh(size), max_tokens)

    @rule(age=ages, max_tokens=answer_sizes, steps=st.integers(0, 3))
    def regenerate(self, age, max_tokens, steps):
        self.ask(self.earlier(age).prompt, max_tokens, steps)

    @rule(age=ages, place=sizes, from_the_end=st.booleans(), size=st.just(0) | sizes, max_tokens=answer_sizes)
    def edit_a_turn(self, age, place, from_the_end, size, max_tokens):
        past = self.earlier(age).prompt + self.earlier(age).ids
        kept = past[: -place if from_the_end else place] or past[:1]
        self.ask(kept + (self.fresh(size) if size else []), max_tokens)

    @rule(short_by=st.integers(1, 4))
    def crowd(self, short_by):
        """Answers that are all about to need a block, and so may have to take turns."""
        for blocks in (self.blocks - 2, 1):
            self.ask(self.fresh(blocks * BLOCK_SIZE - short_by), 9, steps=0)

    @rule(age=ages)
    def cancel(self, age):
        self.earlier(age).request.cancelled.set()

    @rule(blocks=st.integers(1, 3))
    def evict(self, blocks):
        self.cache._evict(blocks)

    @rule()
    def thin_the_windows(self):
        """As when a sliding pool runs out, which one of this size does not."""
        for prefix in self.cache._all():
            for table in prefix.cache.sliding_tables:
                _thin_window(prefix, table.pool)

    @rule(count=st.sampled_from([1, 3, 12]))
    def step(self, count):
        self.is_sound = False
        for _ in range(count):
            self.scheduler.step()
            self.every_block_is_accounted_for()

    @precondition(lambda self: len(self.scheduler.running) > 1)
    @rule()
    def fail_a_pass(self):
        """After the layers have changed their caches. Only a request that was alone and had no draft may end."""
        scheduler = self.scheduler

        def failing(batch):
            del scheduler._execute
            scheduler._execute(batch)
            if len(batch.entries) == 1 and not batch.entries[0].is_decoding:
                running = self.scheduler.running
                self.may_fail |= {each.request for each in running if each.prefix.cache is batch.entries[0].cache}
            raise ZeroDivisionError("on purpose")

        scheduler._execute = failing
        self.step(1)
        vars(scheduler).pop("_execute", None)

    @invariant()
    def every_block_is_accounted_for(self):
        self.is_sound = False
        cache, scheduler = self.cache, self.scheduler
        assert set(cache._active) == {sequence.prefix for sequence in scheduler.running}
        manager, stats, capacity = scheduler._kv_cache, scheduler.stats(), scheduler.limits.capacity
        in_use = len(manager.full_pool.ref_counts)
        assert in_use * BLOCK_SIZE <= stats.tokens_in_use + stats.tokens_cached <= self.blocks * BLOCK_SIZE
        for group, pool in manager.pools.items():
            tables = {prefix: prefix.cache.block_tables[group].blocks for prefix in cache._all()}
            users = Counter(block for table in tables.values() for block in table if block != NO_BLOCK)
            assert pool.ref_counts == users and sorted([*pool.free, *users]) == list(range(pool.num_blocks))
            contents = {}  # a shared block stands for the same tokens in each of its users, as far as both go
            for prefix, table in tables.items():
                assert len(table) >= len(prefix.tokens) / BLOCK_SIZE and (pool.window or NO_BLOCK not in table)
                for index, block in enumerate(table):
                    tokens = prefix.tokens[: (index + 1) * BLOCK_SIZE]
                    place, other = contents.setdefault(block, (index, tokens))
                    assert block == NO_BLOCK or (place == index and tokens[: len(other)] == other[: len(tokens)])
        for prefix in cache._all():
            assert len(prefix.snapshots) <= _MOST_SNAPSHOTS and max(prefix.snapshots, default=0) <= len(prefix.tokens)
        assert all(len(prefix.blocks) == -(-len(prefix.tokens) // BLOCK_SIZE) for prefix in cache._kept)
        slots = [prefix.cache.state_slot for prefix in cache._all() if prefix.cache.state_slot is not None]
        assert sorted(slots + manager.state_pool.free) == list(range(capacity.sequences + capacity.spare_slots))
        for sequence in scheduler.running:  # a draft holds no block between steps
            assert len(sequence.prefix.blocks) <= -(-len(sequence.tokens) // BLOCK_SIZE)
        for prefix in cache._all() if scheduler._speculator.cache_specs else ():  # all that others may take over
            length = len(prefix.tokens) if prefix in cache._kept else whole_blocks(len(prefix.tokens))
            assert tokens_in_rows(prefix)[:length] == list(prefix.tokens[:length])

        unfinished = Counter(sequence.request for sequence in (*scheduler.running, *scheduler.waiting))
        assert unfinished == Counter(answer.request for answer in self.answers if answer.result is None)
        self.is_sound = True

    def teardown(self):
        if not self.is_sound:
            return
        finish(self.scheduler)
        self.every_block_is_accounted_for()
        for answer in self.answers:
            result, request = answer.result, answer.request
            if result.finish_reason == "length":
                assert len(answer.ids) == min(request.max_tokens, self.scheduler.limits.context - len(answer.prompt))
            else:
                assert request in self.may_fail if result.error else request.cancelled.is_set(), result
            assert_answer_within(self.specimen, answer)
        while self.cache._evict(1):
            pass
        assert not any(pool.ref_counts for pool in self.scheduler._kv_cache.pools.values())


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in IN_CI else pytest.mark.full) for kind in KINDS]
)
def test_any_traffic_gets_the_answers_of_a_cold_run(kind, specimens, search):
    variant, fuse, hooked = KINDS[kind]
    specimen = specimens(variant, "fp32")
    model = specimen.load(fuse=fuse, threads=1)
    if hooked is not None:
        layer = model.model.layers[hooked]
        getattr(layer, "self_attn", layer).register_forward_hook(lambda *_: None)
    search(lambda: Traffic(model, specimen), quick=3, full=20, stateful_step_count=20)
