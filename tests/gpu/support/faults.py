"""What a test may break on the simulated machine. A child process that installs the simulation has the same faults."""

import gc
import json
import os
import time
from dataclasses import asdict, dataclass

from tests.gpu.support.memory import PINNED

_VARIABLE = "KTRANSFORMERS_TEST_FAULTS"


@dataclass
class Faults:
    driver_version: int = 13000  # the CUDA that the driver supports. torch is built for 13.0.
    full_cards: tuple[int, ...] = ()  # the indices of those with no room for a context
    launcher: str | None = None  # what Triton lacks: "compiler", "headers" or "libcuda"
    hang: str | None = None  # where it sleeps for ever: "start", "launch", "callbacks" or "flags"
    pin_quota: int | None = None  # the bytes that may be pinned, beyond those that are when this is set
    fatal_kernel: str | None = None  # the name of a Triton kernel, or "*", that kills the context when it runs

    def __setattr__(self, name, value):
        assert name in self.__dataclass_fields__, f"there is no fault named {name}"
        if name in ("driver_version", "full_cards", "pin_quota") and value != getattr(Faults, name):
            gc.collect()  # earlier tests' tensors are unpinned as they go
        super().__setattr__(name, value)
        if name == "pin_quota":
            PINNED.allow(value)
        os.environ[_VARIABLE] = json.dumps(asdict(self))

    def reset(self):
        self.__init__()

    def hang_at(self, place):
        while self.hang == place:
            time.sleep(0.05)


FAULTS = Faults(**json.loads(os.environ.get(_VARIABLE, "{}")))
