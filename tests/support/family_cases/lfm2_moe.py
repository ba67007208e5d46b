"""LFM2-MoE's cases. Its files are written as the dense model's are."""

from tests.support.family_cases.lfm2 import UNUSUAL, contents

__all__ = ["CASES", "contents"]

CASES = {"lfm2_moe": UNUSUAL | {"num_dense_layers": 1, "num_experts": 12, "num_experts_per_tok": 3}}
