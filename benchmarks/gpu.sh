#!/usr/bin/env bash
# The GPU tests and benchmarks on a real GPU. Nothing is downloaded. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1

python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no GPU')"
# Most of the tests' time goes to compiling kernels, which several processes do side by side.
OMP_NUM_THREADS=1 python -m pytest -q --full -n auto --maxprocesses 12 tests/gpu --ignore tests/gpu/test_compilation.py "$@"
for benchmark in products attention handoff models; do
  python "benchmarks/gpu_$benchmark.py"
done
