#!/bin/bash
# Runs one multiswag command on a Ray cluster made of the allocation's nodes. With multiswag's
# environment active:
#   sbatch cluster/slurm.sbatch run cifar10-small --out runs/first --set resources.gpus_per_member=1
#
# Two to three minutes before its time limit, the job checkpoints and goes back into the queue.
#
#SBATCH --job-name=multiswag
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --gpus-per-node=1
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

say() {
    echo "slurm.sbatch: $1" >&2
}

fail() {
    say "$1"
    exit 1
}

trap 'fail "the time limit is near, and Ray has yet to start; give sbatch a longer --time"' USR1

(($#)) || fail "give multiswag's arguments, such as: run cifar10-small --out runs/first"
[[ ${SLURMD_NODENAME:-} ]] || fail "this is no batch job; submit the script with sbatch"
for program in python ray multiswag; do
    command -v "$program" >/dev/null ||
        fail "$program is not on PATH; activate multiswag's environment before sbatch"
done
requeues=${MULTISWAG_REQUEUES:-10}
limit=${MULTISWAG_JOIN_SECONDS:-300}
[[ $requeues =~ ^(0|[1-9][0-9]*)$ ]] || fail "MULTISWAG_REQUEUES is no whole number: $requeues"
[[ $limit =~ ^(0|[1-9][0-9]*)$ ]] || fail "MULTISWAG_JOIN_SECONDS is no whole number: $limit"

running() {
    [[ $'\n'$(jobs -pr)$'\n' == *$'\n'$1$'\n'* ]]
}

ended() {
    ! running "$1"
}

# The driver goes first, while it still has a cluster. When srun ends, Slurm ends its step.
driver=""
finish() {
    trap '' INT TERM USR1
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
# Otherwise a cancelled job prints native stack traces.
export RAY_DISABLE_FAILURE_SIGNAL_HANDLER=1

# New at each start, so a requeued job meets nothing stale. Short, since it holds Unix sockets.
temp_dir=$(mktemp -d "${RAY_TMPDIR:-/tmp}/ray-$SLURM_JOB_ID-XXXXXX")
say "Ray's logs are in $temp_dir on each node"

# Port 0 is any free port, so that two jobs can share a node. Only the client server refuses it.
client_port=$(python -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
cpus=${SLURM_CPUS_PER_TASK:-1}
options=(
    --block --temp-dir="$temp_dir" --num-cpus="$cpus"
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
)
# Ray would count all the machine's memory.
bytes=$((${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * cpus))} * 1024 * 1024))
if ((bytes)); then
    options+=(--memory=$((bytes * 7 / 10)) --object-store-memory=$((bytes * 3 / 10)))
fi

# Each node runs this, and becomes `ray start`. Ray would count GPUs that belong to other jobs.
node='
import os, socket, sys, psutil
folder, *options = sys.argv[1:]
os.makedirs(folder, 0o700, exist_ok=True)
options.append("--num-gpus=" + os.environ.get("SLURM_GPUS_ON_NODE", "0"))
if name := os.environ.get("MULTISWAG_INTERFACE"):
    own = {
        interface: one.address
        for interface, addresses in psutil.net_if_addrs().items()
        for one in reversed(addresses)
        if one.family == socket.AF_INET
    }
    if name not in own:
        sys.exit(f"MULTISWAG_INTERFACE is {name}, but this node has IPv4 only on {sorted(own)}")
    options.append("--node-ip-address=" + own[name])
os.execvp("ray", ["ray", "start", *options])
'

# A step's output is shown only if it fails: even a good end prints errors.
hosts=()
steps=()
start_node() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$cpus" --export=ALL \
        python -c "$node" "$temp_dir" "${@:2}" "${options[@]}" &>"$temp_dir/$1.log" &
    steps+=($!)
    hosts+=("$1")
}

all_nodes_run() {
    for i in "${!steps[@]}"; do
        if ended "${steps[i]}"; then
            say "Ray ended on ${hosts[i]}. Its last lines:"
            tail -n 20 "$temp_dir/${hosts[i]}.log" >&2
            return 1
        fi
    done
}

await() {
    until "$@"; do
        all_nodes_run || exit 1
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

# A drain notice makes members checkpoint. This returns when all have stopped, or after a minute.
drain='
import sys, time, ray
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION as reason
ray.init(address=sys.argv[1], logging_level="ERROR", log_to_driver=False)
held = ray.put(0)  # An empty node would leave at once, and this one has the driver.
deadline, gcs = time.time() + 60, ray._raylet.GcsClient(address=sys.argv[1])
for node in ray.nodes():
    gcs.drain_node(node["NodeID"], reason, "the time limit is near", int(deadline * 1000))
while time.time() < deadline:
    if ray.available_resources().get("CPU") == ray.cluster_resources().get("CPU"):
        break
    time.sleep(0.5)
'

restarts=${SLURM_RESTART_COUNT:-0}
((restarts == 0)) || export MULTISWAG_AWAIT_STORE=1 # Its address was right before.
late=""
near_the_limit() {
    if ((restarts < requeues)); then
        late=yes
    else
        say "the time limit is near, and MULTISWAG_REQUEUES=$requeues allows no more requeues"
    fi
}
trap near_the_limit USR1

# In the background, since bash runs no trap until a foreground command ends.
multiswag "$@" --address "$address" &
driver=$!
while running "$driver" && [[ ! $late ]]; do
    wait "$driver" || true
done

if running "$driver"; then
    say "the time limit is near, so the job stops for requeue $((restarts + 1)) of $requeues"
    timeout 75 python -c "$drain" "$address" || say "members resume from their last checkpoints"
    if running "$driver" || ! wait "$driver"; then
        scontrol requeue "$SLURM_JOB_ID" || fail "Slurm refused; the same sbatch command resumes"
        exit 1
    fi
fi

status=0
wait "$driver" || status=$?
((status == 0)) || all_nodes_run || true
exit "$status"
