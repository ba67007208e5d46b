import pytest

from ktransformers.runtime.cpu_program import CpuProgram


@pytest.fixture
def native_runs(monkeypatch):
    """The layers of each native call."""
    calls, original = [], CpuProgram.run

    def record(self, *args, **kwargs):
        calls.append(list(self.specs))
        return original(self, *args, **kwargs)

    monkeypatch.setattr(CpuProgram, "run", record)
    return calls
