"""GPU kernels, in Triton. A machine without Triton may import only `attention`, `device` and `streaming`."""
