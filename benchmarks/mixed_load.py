"""Time ordinary requests to a service, alone and then beside the requests that burden it most.

python -m benchmarks.mixed_load MODEL

MODEL is an exported predictor. The burden is silent connections, stalled bodies, and clients that
send huge images or cells. The clients share this machine, so it needs a few idle cores.
"""

import argparse
import asyncio
import io
import json
import resource
import time
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.serving import Connection, ours

SILENT, STALLED, HEAVY_CLIENTS = 1100, 300, 6
HALF_A_REQUEST = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"


def heavy_body(example):
    if "images" in example:
        Image.new("1", (7000, 7000)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    ((key, (item,)),) = example.items()
    cell = "1" * 30_000 + "x"
    return json.dumps({key: [dict.fromkeys(item, cell) if key == "rows" else cell]}).encode()


async def percentile(port, seconds, *request):
    """Return the 99th percentile of a request's time in ms, and how often it failed."""
    connection, end, times, failures = Connection(port), time.monotonic() + seconds, [], 0
    while (start := time.monotonic()) < end:
        failures += (await connection.call(*request))[0] != 200
        times.append(time.monotonic() - start)
        await asyncio.sleep(0.005)
    return 1000 * np.percentile(times, 99), failures


async def measure(process, port, seconds):
    document = json.loads((await Connection(port).call("GET", "/openapi.json"))[1])
    content = document["paths"]["/predict"]["post"]["requestBody"]["content"]
    example, statuses = content["application/json"]["example"], Counter()
    requests = [("POST", "/predict", json.dumps(example).encode()), ("GET", "/health")]

    async def report(name):
        timing, peak = asyncio.gather(*(percentile(port, seconds, *one) for one in requests)), 0
        while not (await asyncio.wait([timing], timeout=0.02))[0]:
            peak = max(peak, process.memory_info().rss)
        (predict, failed), (health, unhealthy) = timing.result()
        print(
            f"| {name} | {predict:.1f} | {health:.1f} | {failed + unhealthy} | {peak / 1e6:.0f} |"
        )

    async def burden(body):
        connection = Connection(port)
        while True:
            statuses[(await connection.call("POST", "/predict", body))[0]] += 1

    print("| Load | /predict, ms | /health, ms | Failures | Peak MB |")
    await report("Idle")
    body = heavy_body(example)
    lines = [await asyncio.open_connection("127.0.0.1", port) for _ in range(SILENT + STALLED)]
    for _, writer in lines[:STALLED]:
        writer.write(HALF_A_REQUEST)
    clients = [asyncio.create_task(burden(body)) for _ in range(HEAVY_CLIENTS)]
    await report("Mixed")
    for client in clients:
        client.cancel()
    for _, writer in lines:
        writer.close()
    print(f"Statuses of the heavy requests: {dict(statuses)}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--seconds", type=float, default=9, help="of each load")
    options = parser.parse_args()
    with ours(options.model) as (process, port):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * (SILENT + STALLED), hard))
        asyncio.run(measure(process, port, options.seconds))


if __name__ == "__main__":
    main()
