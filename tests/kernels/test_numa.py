"""The choice of NUMA nodes, and whole models on them, on machines described in a folder."""

import copy
import json
import os
import warnings
from functools import partial

import pytest
import torch

from ktransformers import KTransformersError, machine, optimize_and_load_gguf
from ktransformers.cli.main import main
from ktransformers.diagnostics.doctor import SystemReport
from ktransformers.errors import KTransformersWarning
from ktransformers.kernels import bandwidth
from ktransformers.kernels.cpu import select_cpu
from ktransformers.module_keys import fold
from ktransformers.optimize.options import Options
from tests.support import tiny, topologies
from tests.support.topologies import NODES, meminfo

TWO_SOCKETS = ["0-3,100-103", "4-7,104-107"]
ODD_NODES = ["0-1", "2-3", "4-5", ""]  # 1 has no memory and is nearest to 2, and 3 has only memory
ODD_FILES = {f"{NODES}/has_memory": "0,2-3", f"{NODES}/node1/distance": "32 10 12 11"}
QUOTA = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}


@pytest.fixture
def describe(monkeypatch, tmp_path):
    return partial(topologies.describe, monkeypatch, tmp_path / "machine")


def pools(cpu):
    return {node.id: (node.threads, fold(node.cpus)) for node in cpu.nodes}


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_:
        main(list(map(str, arguments)))
    return exit_.value.code, *capsys.readouterr()


@pytest.mark.parametrize(
    ("description", "options", "expected"),
    [
        ([TWO_SOCKETS], {}, {0: (4, "0-3"), 1: (4, "4-7")}),
        ([TWO_SOCKETS], {"numa_nodes": [1]}, {1: (4, "4-7")}),
        ([TWO_SOCKETS], {"threads": 1}, {0: (1, "0-3"), 1: (0, "4-7")}),
        ([TWO_SOCKETS, QUOTA], {}, {0: (1, "0-3"), 1: (1, "4-7")}),
        ([TWO_SOCKETS, {}, "0-4,105"], {}, {0: (4, "0-3"), 1: (2, "4,105")}),
        ([["0-1", "2-7"]], {"threads": 4}, {0: (1, "0-1"), 1: (3, "2-7")}),
        ([ODD_NODES, ODD_FILES], {}, {0: (2, "0-1"), 2: (4, "2-5")}),
        ([ODD_NODES, ODD_FILES], {"numa_nodes": [2]}, {2: (2, "4-5")}),
        ([ODD_NODES, {"proc/self/numa_maps": "55d0 bind=static:1-2 file=/a:0"}], {}, {1: (4, "0-3"), 2: (2, "4-5")}),
        ([TWO_SOCKETS, {"proc/self/numa_maps": "55d0 interleave:0"}], {}, {0: (4, "0-3"), 1: (4, "4-7")}),
        ([[], {}, "0-1"], {"numa_nodes": [0]}, {0: (2, "0-1")}),
        # With no choice of nodes, nothing is pinned.
        ([["0-3"]], {}, {}),
        ([TWO_SOCKETS, {}, "4-7"], {}, {}),
        ([TWO_SOCKETS, {"proc/self/status": "Mems_allowed:\t2\nMems_allowed_list:\t1"}], {}, {}),
        ([TWO_SOCKETS, {"proc/self/numa_maps": "55d0 bind:0 file=/a"}, "4-7"], {}, {}),
    ],
)
def test_the_nodes_and_their_threads_and_cpus(describe, description, options, expected):
    describe(*description)
    assert pools(select_cpu(**options)) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"sys/devices/cpu_atom/cpus": "0-1"},
        {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": text for n, text in enumerate(["446", "446", "997", "1024"])},
    ],
    ids=["Intel", "Arm"],
)
def test_efficiency_cores_come_second_and_smt_siblings_last(describe, files):
    describe(["0-3,102-103"], files)
    assert [pools(select_cpu(threads, numa_nodes=[0]))[0][1] for threads in (2, 3)] == ["2-3", "0-3"]
    with pytest.warns(KTransformersWarning, match="threads=5 is more than the 4 physical cores"):
        assert pools(select_cpu(5, numa_nodes=[0])) == {0: (5, "0-3,102-103")}


@pytest.mark.parametrize(("files", "named", "limit"), [({}, None, 16), ({}, [1], 8), (QUOTA, None, 3)])
def test_threads_that_would_have_no_cpu_are_not_started(describe, files, named, limit):
    describe(TWO_SOCKETS, files)
    with pytest.warns(KTransformersWarning, match=f"threads=17 is more than the {limit} CPUs"):
        assert select_cpu(17, numa_nodes=named).threads == limit


@pytest.mark.parametrize(
    ("name", "value"), [("OMP_PROC_BIND", "close"), ("OMP_PLACES", "cores"), ("GOMP_CPU_AFFINITY", "0-7")]
)
def test_openmp_binding_does_not_cost_the_other_cores_in_silence(describe, monkeypatch, name, value):
    describe(TWO_SOCKETS, allowed="0")
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setenv(name, value)
    with pytest.warns(KTransformersWarning, match=f"confined the model to 1 of 16 CPUs. Unset {name},"):
        select_cpu()
    monkeypatch.setenv("OMP_PROC_BIND", "FALSE")  # which overrules the others
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        select_cpu()


@pytest.mark.parametrize(("node", "problem"), [(7, "does not exist"), (1, "has no memory"), (3, "has no CPU")])
def test_a_node_that_cannot_be_used_is_refused_before_any_weight_is_read(describe, moe, node, problem, no_reads):
    describe(ODD_NODES, ODD_FILES)
    with pytest.raises(KTransformersError, match=rf"node {node} {problem}.* can use: 0, 2\.$"):
        optimize_and_load_gguf(moe.empty(), numa_nodes=[0, node])


@pytest.mark.parametrize("value", [[3, 0, 1, 1], (0, 1, 3), torch.tensor([0, 1, 3]).numpy(), "0-1, 3", "3,0,1"])
def test_ways_to_name_nodes(value):
    assert Options(numa_nodes=value).numa_nodes == (0, 1, 3)


@pytest.mark.parametrize("value", [2, [], "", "0,", "all", "3-1", "0-", "0-99999999999", [-1], [True], [0.0], [[0]]])
def test_what_names_no_nodes(value):
    with pytest.raises(KTransformersError, match="numa_nodes must list node ids"):
        Options(numa_nodes=value)


def test_memory_on_forbidden_nodes_is_not_available(describe):
    describe(TWO_SOCKETS, meminfo(0, 900) | meminfo(1, 30, cached=70) | {"proc/self/numa_maps": "55d0 bind:1"})
    assert machine.available_memory() == 100 * 1024


@pytest.mark.parametrize(
    ("family", "nodes", "options"),
    [
        ("qwen3_moe", ["0", "1"], {}),
        ("gpt_oss", ["0", "1-2", "3"], {"fuse": False}),
        ("deepseek_v3", ["0", "1", "2", "3"], {"threads": 2}),
        ("qwen3_moe", ["0", "1"], {"numa_nodes": [1]}),
    ],
)
def test_a_model_gives_the_stock_logits(describe, tmp_path, family, nodes, options):
    saved = tiny.saved(family, tmp_path / "model", num_hidden_layers=2, moe_intermediate_size=96)
    describe(nodes, {name: text for node in range(4) for name, text in meminfo(node, 10**6).items()})
    model = optimize_and_load_gguf(saved.empty(), **options)
    assert len(model.lm_head.weight.matrix.cpu.nodes) == len(options.get("numa_nodes", nodes))
    tiny.assert_same_logits(model, saved.stock)
    generate = {"max_new_tokens": 4, "do_sample": False}
    expected = saved.stock.generate(tiny.ids(5), **generate)
    assert torch.equal(copy.deepcopy(model).generate(tiny.ids(5), **generate), expected)


@pytest.mark.parametrize("fuse", [True, pytest.param(False, marks=pytest.mark.full)])
def test_nodes_change_no_bit_of_a_model_without_routed_experts(describe, tmp_path, fuse):
    sizes = {"num_hidden_layers": 2, "first_k_dense_replace": 2, "hidden_size": 128, "tie_word_embeddings": True}
    saved = tiny.saved("deepseek_v3", tmp_path / "model", **sizes)

    def logits():
        model = optimize_and_load_gguf(saved.empty(), quantize="q8_0", fuse=fuse)
        with torch.no_grad():
            return torch.cat([tiny.logits(model, tiny.ids(length)) for length in (1, 3, 100)], dim=1)

    describe(["0-3"])
    expected = logits()
    describe(["0", "1-2", "3"])
    assert torch.equal(logits(), expected)


def test_plan_shows_what_each_node_holds(describe, moe, capsys):
    describe(["0-2", "3"], meminfo(0, 10**6))
    summary = json.loads(run(capsys, "plan", moe.folder, "--json")[1])
    experts = sum(entry["bytes"] for entry in summary["modules"] if entry["op"] == "KExpertsCPU")
    others = summary["memory"]["cpu"]["bytes"] - experts
    assert summary["numa_nodes"] == [
        {
            "node": node,
            "threads": threads,
            "cpus": cpus,
            "experts": size,
            "bytes": size + others * threads // 4,
            "available": available,
        }
        for node, threads, cpus, size, available in [
            (0, 3, "0-2", experts * 3 / 4, 1024e6),
            (1, 1, "3", experts / 4, None),
        ]
    ]
    _, out, _ = run(capsys, "plan", moe.folder, "--numa-nodes", "0")
    assert "NUMA node 0: 3 threads on CPUs 0-2; 1.1 MB of 1.0 GB available, with 786.4 kB of experts\n" in out


def test_a_full_node_warns_and_spills_over(describe, moe):
    describe(["0", "1"], meminfo(0, 10**6) | meminfo(1, 100))
    with pytest.warns(KTransformersWarning, match="node 1 should hold .* and has 102.4 kB available"):
        model = optimize_and_load_gguf(moe.empty())
    tiny.assert_same_logits(model, moe.stock)


@pytest.mark.full
def test_a_draft_model_counts_towards_a_full_node(describe, moe):
    describe(["0", "1"], meminfo(0, 10**6) | meminfo(1, 800))
    optimize_and_load_gguf(moe.empty())  # warnings are errors here
    with pytest.warns(KTransformersWarning, match=r"node 1 should hold 1\.1 MB"):
        optimize_and_load_gguf(moe.empty(), draft_model=moe.folder)


def test_doctor_shows_the_nodes_in_use(describe, capsys, monkeypatch):
    monkeypatch.setattr(SystemReport, "run_checks", lambda _: [])
    describe(ODD_NODES, ODD_FILES | {name: text for node in (0, 2, 3) for name, text in meminfo(node, 1000).items()})
    nodes = json.loads(run(capsys, "doctor", "--json")[1])["cpu"]["numa_nodes"]
    assert [node["share"] for node in nodes] == pytest.approx([1 / 3, 0, 2 / 3, 0])
    text = " ".join(run(capsys, "doctor")[1].split())
    assert "0-1 and 1.0 MB available, and holds 33% of the weights; node 1 has CPUs 2-3, and holds no weights" in text


def test_bandwidth_is_the_sum_of_the_nodes_on_their_own_memory(describe, monkeypatch):
    describe(["0", "1-2"])
    monkeypatch.setattr(bandwidth, "_PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(bandwidth, "_seconds", lambda cpu, streams, _, memory: memory.nbytes / (cpu.threads * streams))
    assert bandwidth.read_bandwidth(select_cpu()) == pytest.approx(3 * 8)
