"""These tests need Triton's compiler in their own process, so they exist only with SIMULATE_PTX=1."""

from tests.gpu.support import execution, rig

collect_ignore_glob = [] if execution.RUNS_PTX and rig.IS_SIMULATED else ["*"]
