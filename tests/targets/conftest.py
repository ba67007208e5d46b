from functools import cache

import pytest

from tests.targets.building import build_driver
from tests.targets.driver import Driver


@pytest.fixture(scope="session")
def driver_of(pytestconfig):
    """The path of the driver for a kind of machine."""
    return cache(lambda machine: build_driver(machine, thorough=pytestconfig.getoption("--full")))


@pytest.fixture(scope="session")
def emulated(driver_of):
    """A running driver for an instruction set, or for "portable on Arm"."""
    drivers = []

    @cache
    def start(target, bf16_products=False):
        if target in ("neon", "portable on Arm"):
            command = [
                "qemu-aarch64",
                "-cpu",
                "neoverse-n1" if target == "neon" else "cortex-a72",
                driver_of("aarch64"),
            ]
        else:
            command = [driver_of("x86_64")]
        drivers.append(Driver(command, target.split()[0], bf16_products))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.process.communicate()
        assert driver.process.returncode == 0
