"""A stand-in for a head's Jobs API, whose jobs follow a script."""

import asyncio
import json
import threading
import zipfile
from importlib.metadata import version
from io import BytesIO

import pytest
from aiohttp import web

from orchestrator.distributed.cluster import runtime
from orchestrator.distributed.jobs import client, dashboard, errands, following


class Head:
    """Each job takes the next of `scripts`, and a step of it whenever it is asked about.

    A step is a text to log, a dict of the job's new state, "silence" or "restart".
    """

    def __init__(self):
        self.scripts, self.sent, self.orders = [], [], []
        self.jobs, self.logs, self.steps, self.packages = {}, {}, {}, {}
        self.version, self.streams, self.silences = {"ray_version": version("ray")}, True, 0

    async def handle(self, request):
        if self.silences:
            self.silences -= 1
            await asyncio.sleep(2 * dashboard.ANSWER_SECONDS)
        match request.method, request.path.strip("/").split("/")[1:]:
            case "GET", ["version"]:
                return web.json_response(self.version)
            case "PUT", ["packages", _, name]:
                self.packages[name] = await request.read()
                return web.Response()
            case "GET", ["jobs"]:
                return web.json_response(list(self.jobs.values()))
            case "POST", ["jobs"]:
                return web.json_response(self._start(await request.json()))
            case "GET", ["jobs", name] if name in self.jobs and self._step(name):
                return web.json_response(self.jobs[name])
            case "GET", ["jobs", name, "logs"] if name in self.jobs:
                return web.json_response({"logs": self.logs[name]})
            case "GET", ["jobs", name, "logs", "tail"] if name in self.jobs and self.streams:
                await (stream := web.WebSocketResponse()).prepare(request)
                for line in self.logs[name].splitlines(keepends=True):
                    await stream.send_str(line)
                await stream.receive()  # It falls silent, as if the power were cut.
                return stream
            case "GET", ["v0", "logs", "file"]:
                return web.Response(body=(self.log_folder / request.query["filename"]).read_bytes())
        return web.Response(status=404)

    def _start(self, sent):
        name, package = sent["submission_id"], sent["runtime_env"]["working_dir"].split("/")[-1]
        self.sent.append(sent)
        self.orders.append(
            json.loads(zipfile.ZipFile(BytesIO(self.packages[package])).read("order.json"))
        )
        self.jobs[name] = sent | {"type": "SUBMISSION", "status": "RUNNING"}
        self.logs[name], self.steps[name] = "", list(self.scripts.pop(0) if self.scripts else ())
        self.on_start(name, self.orders[-1])
        return {"job_id": name, "submission_id": name}

    def on_start(self, name, spec):
        pass

    def _step(self, name):
        match step := self.steps[name].pop(0) if self.steps[name] else {}:
            case "restart":
                self.jobs.clear()
            case "silence":
                self.silences = 2
            case str():
                self.logs[name] += step
            case _:
                self.jobs[name] |= step
        return name in self.jobs


@pytest.fixture
def head(monkeypatch):
    for module in (client, errands, following):
        monkeypatch.setattr(module, "POLL_SECONDS", 0)
    monkeypatch.setattr(client, "PACKAGES", [])
    monkeypatch.setattr(following, "QUIET_SECONDS", 0.02)
    monkeypatch.setattr(following, "MOST_QUIET", 3)
    monkeypatch.setattr(dashboard, "RETRY_SECONDS", 0)
    head, loop = Head(), asyncio.new_event_loop()
    runner = web.AppRunner(
        app := web.Application(), handler_cancellation=True, shutdown_timeout=0.1
    )
    app.router.add_route("*", "/{path:.*}", head.handle)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    head.address = f"http://127.0.0.1:{runner.addresses[0][1]}"
    with runtime.ray_variables(
        {"RAY_AUTH_TOKEN": "0" * 64, "RAY_API_SERVER_ADDRESS": head.address}
    ):
        yield head
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()
