"""The FastAPI application, which uvicorn and Ray Serve both run."""

import asyncio
import hashlib
import hmac
import os
import sys
import time
from collections.abc import Coroutine
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from members import Predictor
from members.errors import DivergedError, InputError
from orchestrator.serving import schema
from orchestrator.serving.admission import ENCODED_BYTES, HELD_BODIES, Bodies, Lanes, Queue
from orchestrator.serving.answers import Answers, model_name
from orchestrator.serving.batching import Batcher
from orchestrator.serving.health import Health
from orchestrator.serving.inputs import EncodedRequest, ImageReader, TooLargeError, reader_for
from orchestrator.serving.metrics import ServiceMetrics
from orchestrator.serving.options import BODY_SECONDS, Options
from orchestrator.serving.reading import NICENESS
from orchestrator.version import __version__

# A longer body is read in another process, so that it does not hold up the others.
QUICK_BYTES = 2**14
# To choose a lane, a byte of a body and an image's file count as this many pixels.
PIXELS_PER_BYTE, PIXELS_PER_FILE = 8, 200_000
# As in nginx, the status that is counted for a client that has gone.
GONE = 499
_NO_TELEMETRY: dict[str, Any] = {
    "telemetry": dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
}


def create_app(predictor: Predictor, options: Options, replica: str | None = None) -> FastAPI:
    """Create the application, with its `Service` as `state.service`."""
    service = Service(predictor, options, replica)
    # The pages at /docs and /redoc would load their scripts from the internet.
    app = FastAPI(
        title="multiswag", version=__version__, docs_url=None, redoc_url=None, **_NO_TELEMETRY
    )
    app.post("/predict", openapi_extra=service.operation)(service.predict)
    app.get("/health", responses={503: {"description": "The model fails"}})(service.health)
    app.get("/drift")(service.drift)
    app.get("/metrics", response_class=Response)(service.metrics)
    app.add_middleware(_Gate, digest=options.token_digest, metrics=service.measured)
    app.state.service = service
    if options.token_digest:
        document = app.openapi()
        document["components"] = {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}
        }
        document["security"], document["paths"]["/health"]["get"]["security"] = [{"token": []}], []
    return app


class Service:
    """The handlers of the application's paths. Their docstrings appear in its OpenAPI document."""

    def __init__(self, predictor: Predictor, options: Options, replica: str | None) -> None:
        self._bodies, self._encoded = Bodies(options), Queue(options.queue, ENCODED_BYTES)
        self._queue = Queue(options.queue, HELD_BODIES * options.body_bytes)
        self._reader = reader = reader_for(bundle := predictor.bundle)
        self._lanes = Lanes(reader, options)
        self.measured = ServiceMetrics(model_name(bundle), bundle.about, replica)
        self._answers = answers = Answers(predictor, reader, self.measured)
        most = min(reader.batch_rows, reader.most_rows)
        # Each has its own thread, so that a small request need not wait for a large one.
        self._small, self._large = Batcher(answers, most), Batcher(answers, most)
        if sys.platform == "linux":  # Elsewhere a priority is the whole process's.
            self._large.thread.submit(os.nice, NICENESS)
        self._health = Health(answers.predict_example, [self._small, self._large], reader.most_rows)
        self.operation = schema.predict_operation(reader, answers.names, answers.columns, options)

    async def predict(self, request: Request) -> Response:
        """Predict each input, with its uncertainty."""
        status, start = 500, time.perf_counter()
        try:
            with self.measured.in_progress.track_inprogress():
                answer, status = await self._admitted(request), 200
            return Response(answer, media_type="application/json")
        except HTTPException as error:
            status = error.status_code
            raise
        except ClientDisconnect:
            return Response(status_code=(status := GONE))
        except asyncio.CancelledError:  # This is how Ray Serve says that the client has gone.
            status = GONE
            raise
        finally:
            self.measured.requests.labels(status).inc()
            self.measured.seconds.observe(time.perf_counter() - start)

    async def health(self) -> dict[str, str]:
        """Say whether the model can answer. This needs no token."""
        if problem := await self._health.problem():
            raise HTTPException(503, problem)
        return {"status": "ok"}

    async def drift(self) -> dict[str, Any]:
        """Say in what the latest rows differ from the validation rows."""
        return await asyncio.to_thread(self._answers.recent_drift)

    async def metrics(self) -> Response:
        """Give the metrics in Prometheus's text format."""
        await self.measure_drift()
        return Response(self.measured.text(), media_type=CONTENT_TYPE_LATEST)

    async def measure_drift(self) -> None:
        self.measured.set_drifts((await self.drift())["drift"] or ())

    async def _admitted(self, request: Request) -> bytes:
        try:
            body = await self._bodies.read(request, BODY_SECONDS)
            with self._queue.place(len(body)):
                content_type = request.headers.get("content-type", "")
                return await _while_connected(request, self._answer(body, content_type))
        except InputError as error:
            raise HTTPException(
                413 if isinstance(error, TooLargeError) else 422, str(error)
            ) from None

    async def _answer(self, body: bytes, content_type: str) -> bytes:
        lanes, reader, is_short = self._lanes, self._reader, len(body) <= QUICK_BYTES
        if is_short and (inputs := reader.read_quickly(body)):
            return await self._predicted(inputs)
        with lanes.place(PIXELS_PER_BYTE * len(body)) as lane:
            if not isinstance(reader, ImageReader):
                in_thread = is_short and reader.suits_threads
                inputs = await lanes.run(lane, in_thread, type(reader).read, body)
                return await self._predicted(inputs)
            # The first lane's process decodes no images, so no body waits behind a decoding.
            files, pixels = await lanes.run(0, not lane, ImageReader.files, body, content_type)
        with lanes.place(pixels + PIXELS_PER_FILE * len(files)) as lane:
            inputs = await lanes.run(lane, not lane, ImageReader.decoded, files)
            return await self._predicted(inputs)

    async def _predicted(self, inputs: EncodedRequest) -> bytes:
        batcher = self._small if self._reader.is_small(inputs.encoded) else self._large
        with self._encoded.place(inputs.encoded.nbytes):
            try:
                answer = await batcher.submit(inputs, len(inputs.encoded))
            except Exception as error:
                self._health.doubt()
                if not isinstance(error, DivergedError):
                    raise
                cause = ["the network's outputs for these inputs are not finite", *inputs.notes]
                raise InputError(". ".join(cause)) from None
        self._health.confirm()
        return answer


async def _while_connected(request: Request, work: Coroutine[Any, Any, bytes]) -> bytes:
    """Drop the work if the client goes. The request's body must have been read."""

    async def leaving() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    answer, left = asyncio.create_task(work), asyncio.create_task(leaving())
    try:
        await asyncio.wait((answer, left), return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        answer.cancel()
        left.cancel()


class _Gate:
    """Names the model in a header, and refuses a request without the token, except for /health."""

    def __init__(self, app: ASGIApp, digest: bytes | None, metrics: ServiceMetrics) -> None:
        self._app, self._digest, self._metrics = app, digest or b"", metrics
        self._header = b"multiswag-model", metrics.model.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), self._header]}
            await send(message)

        app, is_guarded = self._app, scope["type"] == "http" and scope["path"] != "/health"
        if self._digest and is_guarded and not self._has_token(scope):
            self._metrics.requests.labels(401).inc()
            detail = {"detail": "send the service's token, as Authorization: Bearer TOKEN"}
            app = JSONResponse(detail, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send_named)

    def _has_token(self, scope: Scope) -> bool:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        matches = hmac.compare_digest(hashlib.sha256(token.strip()).digest(), self._digest)
        return matches and scheme.lower() == b"bearer"
