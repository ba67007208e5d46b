"""Runs the PTX that Triton compiles for sm_89 on the CPU, and raises a `Fault` for what a GPU might get wrong.

It sees what Triton's interpreter cannot: the compiler's layouts, vector accesses, pipelining and barriers. It does not
see what ptxas makes of the PTX, or Hopper's own instructions. The threads of a warp are taken to run in lockstep, and
no program may spin until another has done something.

`parsing` reads the text. `arithmetic`, `collectives` and `transfers` implement the instructions, on the state in
`programs`. `memory` and `ordering` check the accesses, and `kernel` runs the grid.
"""

from tests.gpu.support.ptx.fault import Fault
from tests.gpu.support.ptx.kernel import Kernel

__all__ = ["Fault", "Kernel"]
