"""The model of a decode step, and the choice of GPU experts that minimises it."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from ktransformers.cli.main import main
from ktransformers.kernels import bandwidth
from ktransformers.optimize.plan.knapsack import LayerCosts, choose_counts
from ktransformers.optimize.plan.step_time import ASSUMED_HANDOFF_SECONDS, ExpertReads, assumed_ram_bandwidth


@pytest.mark.parametrize(("skew", "shared_bytes"), [(0, 0), (0, 40e6), (0.5, 0)])
def test_a_layers_time_is_that_of_sampled_tokens(skew, shared_bytes):
    """Here a token chooses eight different experts, and waits for the slower device."""
    random, ram, vram = np.random.default_rng(0), 100e9, 300e9
    weights = -np.sort(-random.lognormal(0, skew, 128))
    chosen = np.argsort(random.exponential(size=(10_000, 128)) / weights)[:, :8]
    times = ExpertReads(8, np.bincount(chosen.ravel()).astype(float), 3e6, 4e6, shared_bytes).times(ram, vram)
    for count in (0, 16, 64, 100, 124, 128):
        on_gpu = (chosen < count).sum(1)
        slower = np.maximum((8 - on_gpu) * 3e6 / ram, (on_gpu * 4e6 + shared_bytes) / vram).mean()
        handoff = ASSUMED_HANDOFF_SECONDS * (count < 128)
        assert times.total[count] - handoff + shared_bytes / vram == pytest.approx(slower, rel=0.01)


def random_layers(random):
    bandwidths = random.choice([30e9, 60e9, 200e9]), random.choice([200e9, 750e9, 2500e9])
    base, skew = random.choice([0.3e6, 3e6, 25e6]), random.choice([0, 1.2])
    for count in random.choice([5, 8], 4):
        size, hits = int(base * random.choice([1, 1.15, 2])), -np.sort(-random.lognormal(0, skew, count))
        yield LayerCosts(ExpertReads(2, hits, size, size, 0).times(*bandwidths).total, size, count * size)


def test_the_choice_is_within_one_expert_of_the_best_of_all():
    random, exact = np.random.default_rng(0), 0
    for _ in range(300):
        layers = list(random_layers(random))
        room = int(random.uniform(0, 1.1) * sum(layer.ram_bytes for layer in layers))
        seconds = sum(np.ix_(*(layer.seconds for layer in layers)))  # of every placement
        sizes = sum(np.ix_(*(layer.expert_bytes * np.arange(len(layer.seconds)) for layer in layers)))
        chosen = tuple(choose_counts(layers, room))
        loss = seconds[chosen] - seconds[sizes <= room].min()
        assert sizes[chosen] <= room and loss < max(-np.diff(layer.seconds).min() for layer in layers)
        exact += loss < 1e-12
    assert exact > 180


def test_whole_layers_go_first_until_enough_ram_is_given_back():
    layers = [LayerCosts(np.array([9.0, 5, 3, 2, 2 - gain]), 10, 40) for gain in (0.1, 0.3, 0.2)]
    assert choose_counts(layers, 90) == [3, 3, 3]
    assert choose_counts(layers, 90, ram_shortage=40) == [3, 4, 2]
    assert choose_counts(layers, 90, ram_shortage=41) == choose_counts(layers, 90, ram_shortage=999) == [1, 4, 4]


def test_more_threads_are_never_assumed_to_read_less():
    speeds = [assumed_ram_bandwidth(SimpleNamespace(threads=threads)) / 1e9 for threads in (1, 2, 8, 15, 64)]
    assert speeds == [15, 30, 60, 60, 256]


class TestThePlanCommandOnTheCpu:
    @pytest.fixture
    def plan(self, moe, capsys, no_reads):
        def run(*flags):
            with pytest.raises(SystemExit):
                main(["plan", str(moe.folder), "--device", "cpu", "--threads", "1", *flags])
            return capsys.readouterr().out

        return run

    def test_reads_the_active_weights_at_the_assumed_or_the_measured_speed(self, plan, moe, monkeypatch):
        sizes = {name: tensor.nbytes for name, tensor in moe.stock.state_dict().items() if "embed" not in name}
        active = sum(size * 2 / 8 if ".experts." in name else size for name, size in sizes.items())
        monkeypatch.setattr(bandwidth, "read_bandwidth", lambda cpu: 2e9)
        for flags, speed in (([], 15e9), (["--measure-ram"], 2e9)):
            decode = json.loads(plan("--json", *flags))["decode"]
            assert decode["seconds"] - 0.3e-3 == pytest.approx(active / speed, rel=0.01)
        assert "Assumed: 15 GB/s from RAM, 0.3 ms of Python\n  `ktransformers bench`" in plan()
        assert "Measured: 2 GB/s from RAM\n  Assumed: 0.3 ms of Python" in plan("--measure-ram")

    def test_gives_no_estimate_for_layers_that_run_as_modules(self, plan):
        assert "Decode is not estimated: that needs native layers\n" in plan("--no-fuse")
