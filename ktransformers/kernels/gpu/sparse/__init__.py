"""Sparse attention on a GPU: the compressor, the indexer, and attention that gathers what they select.

Each token works by itself and finds its context on the device, so the same kernels serve prefill and CUDA graphs.
runtime/program.py has the formulas.
"""
