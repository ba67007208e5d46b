"""All that exists only for KTransformers' users: their rule files, launch lines, scripts and custom operators.

This package builds on the rest, which knows nothing of it. Two entry points plug it in: `cli/main.py` has their launch
lines translated, and `optimize/optimize.py` has their rule files translated and hands out their `gguf_loader`.
"""
