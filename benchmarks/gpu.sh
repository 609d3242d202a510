#!/usr/bin/env bash
# The CUDA tests and the GPU benchmarks, without Ray, in at most nine minutes. A step that fails is
# named, and the rest still run.
# Usage: [PYTHON=.venv/bin/python] benchmarks/gpu.sh [--quick] [--device cpu]
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
TMPDIR=$(mktemp -d) && export TMPDIR && trap 'rm -rf "$TMPDIR"' EXIT
failed=()

step() {  # NAME SECONDS ARGUMENTS...
    printf '\n## %s\n' "$1"
    timeout --kill-after=1 "$2" "$python" "${@:3}"
    case $? in
        0) return ;;
        124 | 137) failed+=("$1 (out of time after $2 s)") ;;
        *) failed+=("$1") ;;
    esac
    echo "FAILED: ${failed[-1]}"
}

step "The machine" 25 -m benchmarks.machine "$@"
step "CUDA tests of members" 50 -m pytest -q -m cuda tests/members/nn/test_devices.py \
    tests/members/nn/test_precision.py tests/members/training/test_stacking.py \
    tests/members/training/test_recording.py
step "CUDA tests of whole runs, and of the commands after them" 160 -m pytest -q -rs -m cuda \
    -k "not ray" tests/orchestrator/coordinator/test_gpu.py \
    tests/orchestrator/actor/test_models_on_gpu.py tests/orchestrator/deploy/test_later_on_gpu.py
step "Ten members, scaled to 300 epochs" 125 -m benchmarks.speed gpu "$@"
step "Run, export and predict" 175 -m benchmarks.speed job "$@"

echo
((${#failed[@]} == 0)) && echo "Every step passed." && exit 0
printf 'FAILED: %s\n' "${failed[@]}"
exit 1
