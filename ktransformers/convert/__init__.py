"""Quantizes a float or FP8 checkpoint into a compressed-tensors one. See docs/quantization.md."""
