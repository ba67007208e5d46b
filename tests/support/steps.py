"""Drives the model runner with batches of a test's own."""

import torch

from ktransformers.engine.probe import probe
from ktransformers.families import family_of
from ktransformers.runtime.forward_batch import BatchEntry, ForwardBatch
from ktransformers.runtime.kv_cache.manager import KVCacheManager
from ktransformers.runtime.kv_cache.spec import Capacity
from ktransformers.runtime.model_runner import ModelRunner


class Steps:
    @torch.no_grad()
    def __init__(self, model):
        self.runner = runner = ModelRunner.for_engine(model, family_of(model.base_model))
        stock = probe(model, runner).stock
        self.manager = KVCacheManager(runner.cache_specs(), Capacity(1024, sequences=4), stock, runner.gpu_pools())
        self.caches, self.lengths = {}, {}

    @torch.no_grad()
    def run(self, parts, **inputs):
        """Each part has a sequence's name, its new ids or embeddings, and the outputs that it wants."""
        entries = []
        for name, rows, outputs in parts:
            if name not in self.caches:
                self.caches[name], self.lengths[name] = self.manager.new_sequence(), 0
            entries.append(entry := BatchEntry(self.caches[name], self.lengths[name], len(rows), outputs))
            for table in entry.cache.block_tables.values():
                table.allocate(entry.num_cached, entry.length)
            self.lengths[name] = entry.length
        rows = torch.cat([rows for _, rows, _ in parts])
        inputs["inputs_embeds" if rows.is_floating_point() else "input_ids"] = rows
        return self.runner.execute(ForwardBatch(entries, **inputs)).cpu().float()
