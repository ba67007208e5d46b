"""Runs the PTX that Triton compiles for sm_89 on the CPU, and raises a `Fault` for what a GPU might get wrong.

It sees what Triton's interpreter cannot: the compiler's layouts, vector accesses, pipelining and barriers. It does not
see what ptxas makes of the PTX, or Hopper's own instructions. The threads of a warp are taken to run in lockstep.
"""

from tests.gpu.support.ptx.fault import Fault
from tests.gpu.support.ptx.kernel import Kernel

__all__ = ["Fault", "Kernel"]
