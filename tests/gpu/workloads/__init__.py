"""What test_compilation.py compiles: each public `def name(gpu)` in these modules calls kernels at real sizes.

No kernel runs, so `torch.empty(..., device=gpu.device)` serves for every input. With `name.full = True`, a workload is
compiled only under --full.
"""
