"""Python imports this as it starts, in a process that has `rig.child_environment()`."""

from tests.gpu.support import rig

rig.install()
