import pytest
import torch

from tests.support import tiny


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the whole of every matrix")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(autouse=True)
def same_start():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """A tiny random Qwen3-MoE, saved as a Hugging Face folder with a tokenizer."""
    return tiny.saved("qwen3_moe", tmp_path_factory.mktemp("moe"), with_tokenizer=True)


@pytest.fixture
def rules(tmp_path):
    """Writes a rule file."""

    def write(text, name="rule.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def no_reads(monkeypatch):
    """Fails the test if any weight is read."""
    monkeypatch.setattr("ktransformers.weights.tensor.FileTensor.read", lambda *_: pytest.fail("a weight was read"))
