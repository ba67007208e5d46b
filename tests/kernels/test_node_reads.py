"""Where whole models' weights lie and which threads read them, on the machines that described_system.cpp plays.

The test runs this file again in a process that has that library preloaded.
"""

import ctypes
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from ktransformers import optimize_and_load_gguf
from tests.support import tiny, topologies
from tests.targets.building import ROOT, compile_source

# In F32, every share then ends with a page.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 2}
MODELS = {
    "deepseek_v3": {"q_lora_rank": 128, "kv_lora_rank": 128, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {
        "head_dim": 64,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "shared_expert_intermediate_size": 128,
        "layer_types": ["linear_attention", "full_attention"],
    },
}
EXPECTED = {
    "deepseek_v3": ["q_b_proj", "o_proj", "keys", "values", "0.mlp.up_proj", "shared_experts.down_proj", "lm_head"],
    "qwen3_5_moe_text": ["in_proj_qkv", "out_proj", "k_proj", "shared_expert.gate_proj", "lm_head"],
}
MACHINES = [(["0-1", "8-9"], [2, 2]), (["0", "8-10"], [1, 3]), (["0", "8", "16", "24"], [1, 1, 1, 1])]


@pytest.mark.full
@pytest.mark.skipif(mmap.PAGESIZE != 4096, reason="larger pages would hold rows of two nodes")
def test_each_node_holds_its_share_and_alone_reads_it(tmp_path):
    library = tmp_path / "described_system.so"
    compile_source("g++", Path(__file__).with_name("described_system.cpp"), library, "-shared", "-fPIC")
    command, environment = [sys.executable, "-m", __name__, tmp_path], os.environ | {"LD_PRELOAD": str(library)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr


class Watched:
    """A matrix's pages: the node of each, and the nodes that have read it since, as bits."""

    system = ctypes.CDLL(None)

    def __init__(self, matrix):
        memory = np.frombuffer(matrix.native, np.uint8)
        pages = [ctypes.c_void_p(memory.ctypes.data + offset) for offset in range(0, memory.size, mmap.PAGESIZE)]
        self.nodes, self.readers = np.array(list(map(self.system.node_of, pages))), np.zeros(len(pages), np.uint8)
        self.system.watch(pages[0], ctypes.c_size_t(memory.size), self.readers.ctypes)

    @property
    def is_read_locally(self):
        return np.array_equal(self.readers, 1 << self.nodes)


def dense_matrices(model):
    """Those with 32 rows, or a head, for each of four nodes."""
    matrices = {}
    for key, module in model.named_modules():
        if key.endswith(("proj", "qkv", "lm_head")) and hasattr(getattr(module, "weight", None), "matrix"):
            matrices[key] = module.weight.matrix
        if up := vars(module).get("packed_kv_b"):
            matrices |= {f"{key}.keys": up.keys, f"{key}.values": up.values}
    return {key: matrix for key, matrix in matrices.items() if matrix.rows >= 128 or matrix.count >= 4}


def watch_a_step(saved, nodes, tokens, **options):
    with pytest.MonkeyPatch.context() as patch:
        topologies.describe(patch, saved.folder / "+".join(nodes), nodes)
        model = optimize_and_load_gguf(saved.empty(), **options)
    # Embeddings, because the caller looks up a token's row wherever it lies.
    inputs = saved.stock.get_input_embeddings()(tiny.ids(tokens))
    watched = {key: Watched(matrix) for key, matrix in dense_matrices(model).items()}
    assert tiny.relative_error(model(inputs_embeds=inputs).logits, saved.stock(inputs_embeds=inputs).logits) < 1e-4
    return model, watched


def check_models(folder):
    kept = []  # the library goes on watching their addresses
    for family, sizes in MODELS.items():
        saved = tiny.saved(family, folder / family, **SIZES, **sizes)
        for (nodes, cores), tokens, fuse in zip(MACHINES * 2, [1, 4] * 3, [True] * 4 + [False] * 2, strict=True):
            kept.append(watch_a_step(saved, nodes, tokens, fuse=fuse))
            watched = kept[-1][1]
            assert all(any(key.endswith(name) for key in watched) for name in EXPECTED[family]), list(watched)
            for key, pages in watched.items():
                assert pages.is_read_locally, (family, nodes, tokens, fuse, key, pages.nodes, pages.readers)
                shares = np.bincount(pages.nodes) / len(pages.nodes)
                assert shares == pytest.approx(np.array(cores) / 4, abs=0.125), (family, nodes, key)

    kept.append(watch_a_step(saved, MACHINES[0][0], 1, threads=1))
    head = kept[-1][1]["lm_head"]  # one thread stays where it is, and reads all
    assert set(head.nodes) == {0, 1} and set(head.readers) == {1}


if __name__ == "__main__":
    with torch.no_grad():
        check_models(Path(sys.argv[1]))
