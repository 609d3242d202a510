"""Time ordinary requests to a service, alone and then beside the requests that burden it most.

python -m benchmarks.mixed_load MODEL

MODEL is an exported predictor. Each load has silent connections, stalled bodies, and clients that
send one kind of heavy request, or all kinds. The clients share this machine.
"""

import argparse
import asyncio
import io
import json
import os
import resource
import time
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.serving import Connection, ours

SILENT, STALLED, HEAVY_CLIENTS = 1100, 300, 6
HALF_A_REQUEST = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"


def heavy_bodies(example, most):
    """`most` is the number of rows in the largest request."""
    ((key, (item,)),) = example.items()
    found = {"Most rows": json.dumps({key: [item] * most}).encode()}
    if key == "images":
        Image.new("RGBA", (7000, 7000)).save(file := io.BytesIO(), "PNG")
        return found | {"Huge images": file.getvalue()}
    if key == "texts":
        return found | {"Long texts": json.dumps({key: ["a word " * 30_000]}).encode()}
    for name, cell in {"Long cells": "1" * 30_000 + "x", "Wrong cells": "x"}.items():
        found[name] = json.dumps({key: [dict.fromkeys(item, cell)]}).encode()
    return found


async def times_of(port, seconds, *request):
    """Return the times of a repeated request in ms, and how often it failed."""
    connection, end, times, failures = Connection(port), time.monotonic() + seconds, [], 0
    while (start := time.monotonic()) < end:
        failures += (await connection.call(*request))[0] != 200
        times.append(1000 * (time.monotonic() - start))
        await asyncio.sleep(0.005)
    return times, failures


async def measure(process, port, seconds):
    document = json.loads((await Connection(port).call("GET", "/openapi.json"))[1])
    content = document["paths"]["/predict"]["post"]["requestBody"]["content"]["application/json"]
    example, statuses = content["example"], Counter()
    requests = [("POST", "/predict", json.dumps(example).encode()), ("GET", "/health")]
    (listed,) = content["schema"]["properties"].values()
    heavy = heavy_bodies(example, listed["maxItems"])

    async def report(name, idle=None):
        timing, peak = asyncio.gather(*(times_of(port, seconds, *one) for one in requests)), 0
        family = [process, *process.children(recursive=True)]
        shared = sum(one.memory_info().rss - one.memory_full_info().pss for one in family)
        while not (await asyncio.wait([timing], timeout=0.02))[0]:
            peak = max(peak, sum(one.memory_info().rss for one in family) - shared)
        (times, failed), (health, unhealthy) = timing.result()
        median, slow = np.percentile(times, [50, 99])
        print(
            f"| {name} | {median:.1f} | {slow:.1f} | {slow / (idle or slow):.1f} "
            f"| {np.percentile(health, 99):.1f} | {failed + unhealthy} | {peak / 1e6:.0f} "
            f"| {dict(statuses)} |"
        )
        return slow

    async def burden(body):
        connection = Connection(port)
        try:
            while True:
                statuses[(await connection.call("POST", "/predict", body))[0]] += 1
        finally:
            connection.streams and connection.streams[1].close()

    print(
        "| Load | Median, ms | 99th percentile | Times idle | That of /health | Failures | Peak MB "
        "| Heavy requests by status |"
    )
    await times_of(port, 1, *requests[0])
    idle = await report("Idle")
    for name, bodies in [*((name, [heavy[name]]) for name in heavy), ("All", heavy.values())]:
        lines = [await asyncio.open_connection("127.0.0.1", port) for _ in range(SILENT + STALLED)]
        for _, writer in lines[:STALLED]:
            writer.write(HALF_A_REQUEST)
        statuses.clear()
        clients = [asyncio.create_task(burden(one)) for one in islice(cycle(bodies), HEAVY_CLIENTS)]
        await report(name, idle)
        for client in clients:
            client.cancel()
        for _, writer in lines:
            writer.close()
        await asyncio.gather(*clients, return_exceptions=True)
        for body in bodies:  # It is answered after the work that was left.
            await Connection(port).call("POST", "/predict", body)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--seconds", type=float, default=9, help="of each load")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="PyTorch's")
    options = parser.parse_args()
    with ours(options.model, OMP_NUM_THREADS=str(options.threads)) as (process, port):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * (SILENT + STALLED), hard))
        asyncio.run(measure(process, port, options.seconds))


if __name__ == "__main__":
    main()
