"""Qwen3-MoE."""

from ktransformers.families.base import Family


class Qwen3Moe(Family):
    model_type = "qwen3_moe"
    architecture = "qwen3moe"
