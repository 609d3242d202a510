"""Measure a predictor and its service, each beside a plain baseline in the same run.

python -m benchmarks.serving row MODEL TABLE        # one row, against its draws in plain PyTorch
python -m benchmarks.serving rows MODEL TABLE       # 100,000 rows, against the same
python -m benchmarks.serving service MODEL TABLE    # 32 clients, against a plain FastAPI handler
python -m benchmarks.serving soak MODEL TABLE       # 100,000 requests, some of them malformed
python -m benchmarks.serving failover MODEL TABLE   # the same on Ray Serve, which loses a replica

MODEL is an exported predictor of a table or of texts, and TABLE a CSV file with its columns.
"""

import argparse
import asyncio
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch

from members import Predictor
from members.data.preprocessing.columns import Numeric
from members.deploy.bundle import read_base, read_weights
from members.likelihoods import GaussianMixture

CLIENTS, DISTINCT_ROWS, MALFORMED_EVERY = 32, 500, 10
# The baseline gets whichever of these is quickest.
BATCH_SIZES = (512, 2048, 8192)


def table_of(options, rows):
    table = pd.read_csv(options.table, keep_default_na=False, na_values=[""])
    return table.sample(rows, replace=True, random_state=0).reset_index(drop=True)


def plain_pytorch(model):
    """Return a function of encoded rows. Each draw is a network that is loaded already."""
    bundle, networks = Predictor.load(model).bundle, []
    for member in bundle.members:
        for draw in member[1:]:
            networks.append(network := bundle.network.build().eval())
            if bundle.base:
                read_base(model.joinpath, bundle.base).load_into(network)
            for name in (member[0], draw):
                network.load_state_dict(read_weights(model.joinpath, name), strict=False)
    likelihood = bundle.likelihood

    @torch.inference_mode()
    def predict(features):
        """Give the mean probabilities, or the mixture's mean and variance, in float32."""
        outputs = torch.stack([network(features) for network in networks])
        if likelihood.classes:
            return outputs.softmax(-1).mean(0)
        if not isinstance(likelihood, GaussianMixture):
            outputs = torch.cat([outputs, torch.zeros_like(outputs[..., :1])], dim=-1)
        means, noises, logits = outputs.chunk(3, dim=-1)
        weights, variances = logits.softmax(-1), torch.nn.functional.softplus(noises).square()
        mean = (weights * means).sum(-1).mean(0)
        return mean, (weights * (variances + means.square())).sum(-1).mean(0) - mean.square()

    return predict


def median_seconds(cases, rounds):
    """Time the cases in turn, so that a busy moment affects them alike."""

    def seconds(case):
        start = time.perf_counter()
        case()
        return time.perf_counter() - start

    found = np.array([[seconds(case) for case in cases.values()] for _ in range(rounds)])
    return dict(zip(cases, np.median(found, axis=0), strict=True))


def with_features(options, rows):
    predictor, table = Predictor.load(options.model), table_of(options, rows)
    form = predictor.bundle.preprocessing
    predictor.predict(table[:1])
    print(f"{predictor.bundle.network.name} with {predictor.bundle.draws} draws, on one thread")
    return predictor, table, torch.from_numpy(form.encode(form.matched(table)))


def row(options):
    predictor, table, features = with_features(options, 1)
    plain, record = plain_pytorch(options.model), table.to_dict("records")
    cases = {
        "Plain PyTorch, already encoded": lambda: plain(features),
        "Predictor, a dict": lambda: predictor.predict(record),
        "Predictor, a DataFrame": lambda: predictor.predict(table),
    }
    show_times(median_seconds(cases, options.count or 1000))


def rows(options):
    predictor, table, features = with_features(options, options.count or 100_000)
    plain = plain_pytorch(options.model)

    def in_batches(size, rows=None):
        return lambda: [plain(batch) for batch in features[:rows].split(size)]

    trials = median_seconds({size: in_batches(size, 8192) for size in BATCH_SIZES}, 3)
    size = min(trials, key=trials.get)
    cases = {
        f"Plain PyTorch, already encoded, in batches of {size}": in_batches(size),
        "Predictor, a DataFrame": lambda: predictor.predict(table),
    }
    show_times(median_seconds(cases, 3))


def show_times(times):
    baseline = next(iter(times.values()))
    for name, seconds in times.items():
        print(f"| {name} | {1000 * seconds:,.2f} ms | {seconds / baseline:.2f} |")


def plain_service():
    """What one would write around the predictor: a handler in FastAPI's threads, or in its loop."""
    from fastapi import FastAPI
    from fastapi.responses import JSONResponse

    predictor, app = Predictor.load(os.environ["MODEL"]), FastAPI()
    warnings.simplefilter("ignore")

    @app.post("/in_threads")
    def in_threads(body: dict):
        return JSONResponse({"predictions": answers_of(predictor, body["rows"])})

    @app.post("/in_loop")
    async def in_loop(body: dict):
        return in_threads(body)

    return app


def answers_of(predictor, records):
    columns = predictor.columns(predictor.predict(records))
    cells = {
        name: one.flatten().tolist()
        if isinstance(one, torch.Tensor)
        else one or [None] * len(records)
        for name, one in columns.items()
    }
    rows = zip(*cells.values(), strict=True)
    return [{n: None if v != v else v for n, v in zip(cells, row, strict=True)} for row in rows]


@contextmanager
def listening(*arguments, **variables):
    """Start a server with one PyTorch thread, and yield its process and port once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as door:
        port = door.getsockname()[1]
    command = [sys.executable, *map(str, arguments), "--port", str(port)]
    variables = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as process:
        try:
            while asyncio.run(Connection(port).call("GET", "/openapi.json"))[0] != 200:
                if process.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(0.5)
            yield psutil.Process(process.pid), port
        finally:
            process.terminate()


def ours(model, *arguments, **variables):
    main = "from orchestrator.cli import main; main()"
    return listening("-c", main, "serve", model, "--device", "cpu", *arguments, **variables)


class Connection:
    """A minimal HTTP client. A library's would take much of a small machine's time."""

    def __init__(self, port):
        self.port, self.streams = port, None

    async def call(self, method, path, body=b""):
        """Return the status and the body. The status is 0 if the connection fails."""
        try:
            self.streams = self.streams or await asyncio.open_connection("127.0.0.1", self.port)
            reader, writer = self.streams
            head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
            writer.write(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            if b"content-length:" not in head:
                return int(head.split()[1]), await reader.readuntil(b"0\r\n\r\n")
            length = int(head.partition(b"content-length:")[2].split()[0])
            return int(head.split()[1]), await reader.readexactly(length)
        except (OSError, EOFError):
            self.streams = None
            return 0, b""


def load(port, client):
    """Run `client` on each of the connections."""

    async def together():
        await asyncio.gather(*(client(Connection(port)) for _ in range(CLIENTS)))

    asyncio.run(together())


def records_of(options):
    table = table_of(options, DISTINCT_ROWS)
    return json.loads(table.to_json(orient="records", double_precision=15))


def service(options):
    bodies = [json.dumps({"rows": [record]}).encode() for record in records_of(options)]

    def rate(process, port, path, seconds):
        """Return the requests for each second, and for each second of the server's CPU time."""
        numbers, start, used = count(), time.perf_counter(), sum(process.cpu_times()[:2])

        async def client(connection):
            while time.perf_counter() < start + seconds:
                status, body = await connection.call(
                    "POST", path, bodies[next(numbers) % len(bodies)]
                )
                assert status == 200, body

        load(port, client)
        spent = time.perf_counter() - start, sum(process.cpu_times()[:2]) - used
        return next(numbers) / np.array(spent)

    factory = "benchmarks.serving:plain_service", "--factory", "--log-level", "warning"
    with (
        listening("-m", "uvicorn", *factory, MODEL=str(options.model)) as plain,
        ours(options.model) as own,
    ):
        cases = {
            "A plain handler, with def": (*plain, "/in_threads"),
            "A plain handler, with async def": (*plain, "/in_loop"),
            "multiswag serve": (*own, "/predict"),
        }
        # The first round warms up.
        rounds = [
            [rate(*one, length) for one in cases.values()]
            for length in (0.2, *[options.count or 6] * 2)
        ]
    rates = np.mean(rounds[1:], axis=0)
    print("| | Requests a second | Against the better plain one | The same, by CPU time |")
    for name, found, ratios in zip(cases, rates, rates / rates[:2].max(axis=0), strict=True):
        print(f"| {name} | {found[0]:,.1f} | {ratios[0]:.2f} | {ratios[1]:.2f} |")


def is_right(found, expected):
    """Batching may change the rounding, which can move a row across a threshold only rarely."""
    floats = [name for name, value in expected.items() if isinstance(value, float)]
    close = (math.isclose(found[n], expected[n], rel_tol=1e-3, abs_tol=1e-4) for n in floats)
    return all(close) and all(found[n] == expected[n] for n in expected.keys() - floats)


def checked_load(options, port, total, at_tenths):
    """Send `total` requests and check each answer. One that gets a server's error is sent again."""
    predictor, records = Predictor.load(options.model), records_of(options)
    expected, form = answers_of(predictor, records), predictor.bundle.preprocessing
    column = next(iter(form.names_of(Numeric)), form.names[0])
    spoilers = [
        lambda record: {"rows": [record | {column: [1]}]},
        lambda record: {"rows": [record, {k: v for k, v in record.items() if k != column}]},
        lambda record: {"rows": [record | {column: "many" if form.names_of(Numeric) else {}}]},
    ]
    tally, numbers, start = Counter(), count(), time.perf_counter()

    async def client(connection):
        while (number := next(numbers)) < total:
            if number and number % (total // 10) == 0:
                at_tenths(number // (total // 10))
            at, is_bad = number * 7 % len(records), number % MALFORMED_EVERY == 3
            sent = spoilers[number % 3](records[at]) if is_bad else {"rows": [records[at]]}
            is_cut = is_bad and number % 4 == 1
            body = json.dumps(sent).encode()[: -5 if is_cut else None]
            for _ in range(600):
                status, answer = await connection.call("POST", "/predict", body)
                if 0 < status < 500:
                    break
                tally["sent again"] += 1
                await asyncio.sleep(0.1)
            if is_bad:
                right = status == 422 and (is_cut or column in json.loads(answer)["detail"])
            else:
                right = status == 200 and is_right(*json.loads(answer)["predictions"], expected[at])
            tally["wrong" if not right else "refused rightly" if is_bad else "right"] += 1

    load(port, client)
    names = ("right", "refused rightly", "wrong", "sent again")
    print(
        f"{total:,} requests in {time.perf_counter() - start:.0f} s:",
        *(f"{tally[n]:,} {n};" for n in names),
    )
    return tally["wrong"]


def show_memory(name, sizes):
    shown = ", ".join(f"{size / 1e6:.0f}" for size in sizes)
    print(f"{name}, MB at each tenth: {shown}; last over second {sizes[-1] / sizes[1]:.3f}")


def soak(options):
    with ours(options.model) as (process, port):
        sizes = []

        def measure(_):
            sizes.append(process.memory_info().rss)

        wrong = checked_load(options, port, options.count or 100_000, measure)
        measure(10)
    show_memory("The service", sizes)
    return wrong


def failover(options):
    from cluster.local import LocalCluster

    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(LocalCluster(home, jobs_api=False))
        node = psutil.Process(cluster.add_node(2).pid)
        arguments = "--address", cluster.address, "--replicas", 2
        port = stack.enter_context(ours(options.model, *arguments, **cluster.environment))[1]
        while len(first := replicas_under(node)) < 2 or not all(map(has_answered(port), first)):
            time.sleep(0.5)
        (victim, survivor), sizes, killed = first, [], []

        def step(tenth):
            sizes.append(survivor.memory_info().rss)
            if tenth == 3:
                victim.kill()
                killed.append(time.time())

        wrong = checked_load(options, port, options.count or 20_000, step)
        step(10)
        while not (
            new := [one for one in replicas_under(node) if one not in first]
        ) or not has_answered(port)(new[0]):
            if time.time() > killed[0] + 300:
                sys.exit("no replica took the killed one's place")
            time.sleep(0.5)
        delay = new[0].create_time() - killed[0]
        print(f"A new replica started {delay:.0f} s after the kill, and answers")
    show_memory("The other replica", sizes)
    return wrong


def replicas_under(node):
    found = []
    for process in node.children(recursive=True):
        with suppress(psutil.Error):
            if "ServeReplica" in " ".join(process.cmdline()):
                found.append(process)
    return found


def has_answered(port):
    """Return a test of whether a replica serves, which its own start time in /metrics shows."""

    async def start_times():
        pages = await asyncio.gather(*(Connection(port).call("GET", "/metrics") for _ in range(16)))
        key = b"\nprocess_start_time_seconds{"
        return {float(page.partition(key)[2].split()[1]) for status, page in pages if status == 200}

    return lambda replica: any(
        abs(at - replica.create_time()) < 0.015 for at in asyncio.run(start_times())
    )


def main():
    parts = {part.__name__: part for part in (row, rows, service, soak, failover)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--count", type=int, help="repeats, rows, seconds or requests, by the part")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sys.exit(bool(parts[options.part](options)))


if __name__ == "__main__":
    main()
