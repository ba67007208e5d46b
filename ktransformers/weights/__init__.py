"""GGUF and safetensors files, read lazily into one kind of tensor, and packed for the kernels."""
