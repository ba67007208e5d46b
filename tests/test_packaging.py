"""What a build does short of compiling. benchmarks/installs.py installs the package whole."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LEFTOVERS = shutil.ignore_patterns("__pycache__", "*.so")


@pytest.fixture
def clone(tmp_path):
    for name in ("csrc", "ktransformers"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=LEFTOVERS)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def python(folder, *arguments, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])} | environment
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)


def files_in(root, folder):
    return {str(path.relative_to(root)) for path in (root / folder).rglob("*") if path.is_file()}


def test_the_sdist_has_all_sources_and_the_wheel_all_of_the_package(clone):
    package, native = files_in(clone, "ktransformers"), files_in(clone, "csrc")
    assert {"ktransformers/optimize_rules/default.yaml", "ktransformers/server/page/static/index.html"} < package
    assert "ktransformers/families/deepseek_v4.jinja" in package
    result = python(clone, "setup.py", "build_py", "--build-lib", "wheel", "sdist")
    assert result.returncode == 0, result.stderr
    assert files_in(clone / "wheel", "ktransformers") == package
    with tarfile.open(*(clone / "dist").iterdir()) as sdist:
        assert {name.partition("/")[2] for name in sdist.getnames()} >= package | native


@pytest.mark.parametrize(
    ("compiler", "words"),
    [
        (None, "needs a C++20 compiler, such as GCC 12"),
        ('exec g++ "$@" -std=c++17', "needs a C++20 compiler, such as GCC 12"),
        ('for word; do shift; [[ $word = -I* ]] || set -- "$@" "$word"; done; exec g++ "$@"', "this Python's headers"),
    ],
    ids=["none", "old", "without headers"],
)
def test_a_build_says_what_it_lacks(clone, compiler, words):
    path = clone / "compiler"
    if compiler:
        path.write_text(f"#!/usr/bin/env bash\n{compiler}\n")
        path.chmod(0o755)
    result = python(clone, "setup.py", "build_ext", CC=str(path), CXX=str(path))
    assert result.returncode == 1
    assert words in result.stderr.splitlines()[-1]


def test_a_stale_extension_is_refused(clone):
    for extension in (ROOT / "ktransformers/kernels").glob("*.so"):
        shutil.copy(extension, clone / "ktransformers/kernels")
    (clone / "csrc/.#flags.py").symlink_to("an editor's lock")
    assert python(clone, "-c", "import ktransformers.kernels.extension").stderr == ""
    with open(clone / "csrc/formats/tile.h", "a") as header:
        header.write("// changed\n")
    result = python(clone, "-c", "import ktransformers.kernels.extension")
    assert f"stale: csrc/ has changed since it was built. Run `pip install -e .` in {clone}" in result.stderr
