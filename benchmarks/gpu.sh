#!/usr/bin/env bash
# The CUDA tests, then the GPU benchmark, in at most ten minutes. Ray is used only if it is there.
# Usage: [PYTHON=.venv/bin/python] benchmarks/gpu.sh [--quick]
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

"$python" -c "import torch; print(torch.cuda.get_device_name(), 'with PyTorch', torch.__version__)" \
    2>/dev/null || { echo "$python has no PyTorch that sees a GPU" >&2; exit 2; }
tests=(tests/members/nn/test_devices.py tests/members/training/test_stacking.py)
if "$python" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('ray'))"; then
    tests+=(tests/orchestrator/distributed/pool/test_gpu.py)
fi
timeout 180 "$python" -m pytest -q -m cuda "${tests[@]}"
tested=$?
timeout 390 "$python" -m benchmarks.speed gpu "$@" && exit "$tested"
