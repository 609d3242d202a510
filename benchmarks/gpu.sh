#!/usr/bin/env bash
# The CUDA tests, then the GPU benchmark, in at most ten minutes. Ray is used only if it is there.
# Usage: [PYTHON=.venv/bin/python] benchmarks/gpu.sh [--quick]
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

"$python" -c "import torch; print(torch.cuda.get_device_name(), 'with PyTorch', torch.__version__)" \
    2>/dev/null || { echo "$python has no PyTorch that sees a GPU" >&2; exit 2; }
failed=0
timeout 60 "$python" -m pytest -q -m cuda \
    tests/members/nn/test_devices.py tests/members/nn/test_precision.py tests/members/training/test_stacking.py || failed=1
# In its own process, since it needs more packages than the tests above.
timeout 140 "$python" -m pytest -q -m cuda tests/orchestrator/distributed/pool/test_gpu.py || failed=1
timeout 390 "$python" -m benchmarks.speed gpu "$@" && exit "$failed"
