#!/bin/bash
# Runs one multiswag command on a Ray cluster made of the allocation's nodes. With multiswag's
# environment active:
#   sbatch cluster/slurm.sbatch run cifar10-small --out runs/first --set resources.gpus_per_member=1
#
#SBATCH --job-name=multiswag
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --gpus-per-node=1
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

fail() {
    echo "slurm.sbatch: $1" >&2
    exit 1
}

(($#)) || fail "give multiswag's arguments, such as: run cifar10-small --out runs/first"
[[ ${SLURMD_NODENAME:-} ]] || fail "this is no batch job; submit the script with sbatch"
for program in python ray multiswag; do
    command -v "$program" >/dev/null ||
        fail "$program is not on PATH; activate multiswag's environment before sbatch"
done

running() {
    [[ $'\n'$(jobs -pr)$'\n' == *$'\n'$1$'\n'* ]]
}

ended() {
    ! running "$1"
}

# The driver goes first, while it still has a cluster. When srun ends, Slurm ends its step.
driver=""
steps=()
finish() {
    trap '' INT TERM
    if [[ $driver ]] && running "$driver"; then
        kill "$driver" 2>/dev/null || true
        wait "$driver" || true
    fi
    for pid in $(jobs -pr); do
        kill "$pid" 2>/dev/null || true
    done
    wait
}
trap finish EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

# The token travels in the environment alone: other users can read command lines.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
# Without the URL, Ray reports that reports are off.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled

# New at each start, so a requeued job meets nothing stale. Short, since it holds Unix sockets.
temp_dir=$(mktemp -d "${RAY_TMPDIR:-/tmp}/ray-$SLURM_JOB_ID-XXXXXX")
echo "Ray's logs are in $temp_dir on each node"

# Ray's metrics would be served on every interface with no token. Two of their three servers have
# no switch, but do not start on a port that cannot exist.
export RAY_enable_metrics_collection=0 AUTOSCALER_METRIC_PORT=-1 DASHBOARD_METRIC_PORT=-1

# Port 0 is any free port, so that two jobs can share a node. Only the client server refuses it.
client_port=$(python -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
cpus=${SLURM_CPUS_PER_TASK:-1}
options=(
    --block --temp-dir="$temp_dir" --num-cpus="$cpus"
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
)
# Ray counts only the job's GPUs, but would count all the machine's memory.
bytes=$((${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * cpus))} * 1024 * 1024))
if ((bytes)); then
    options+=(--memory=$((bytes * 7 / 10)) --object-store-memory=$((bytes * 3 / 10)))
fi

hosts=()
start_node() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$cpus" --export=ALL \
        ray start "${@:2}" "${options[@]}" &
    steps+=($!)
    hosts+=("$1")
}

limit=${MULTISWAG_JOIN_SECONDS:-300}
await() {
    until "$@"; do
        for i in "${!steps[@]}"; do
            running "${steps[i]}" || fail "Ray ended on ${hosts[i]} before all nodes had joined"
        done
        ((SECONDS < limit)) ||
            fail "not all nodes joined within $limit s; MULTISWAG_JOIN_SECONDS sets the limit"
        sleep 0.2
    done
}

# The head is on this script's node, and writes its address once it is up.
start_node "$SLURMD_NODENAME" --head --port=0 --ray-client-server-port="$client_port" \
    --include-dashboard=false --disable-usage-stats
await test -s "$temp_dir/ray_current_cluster"
address=$(<"$temp_dir/ray_current_cluster")

allocation=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
for host in $allocation; do
    [[ $host == "$SLURMD_NODENAME" ]] || start_node "$host" --address="$address"
done

python -c '
import sys, time, ray
ray.init(address=sys.argv[1], logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(0.2)
' "$address" "${#hosts[@]}" &
counter=$!
await ended "$counter"
wait "$counter" || fail "could not count the nodes at $address"

# In the background, since bash runs no trap until a foreground command ends.
multiswag "$@" --address "$address" &
driver=$!
wait "$driver"
