"""The lease on Google Cloud Storage: the real gcsfs, and a small imitation of its server."""

import json
import threading
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec.config
import pytest

from members.errors import StorageError
from orchestrator.locations import files_in, locate
from orchestrator.store import locks
from orchestrator.store.locks import Lease

pytestmark = pytest.mark.skipif(not find_spec("gcsfs"), reason="needs gcsfs")


class Bucket(BaseHTTPRequestHandler):
    """The part of the JSON API that small objects need. It serves one request at a time."""

    def do_GET(self):
        name, query, objects = self.parsed()
        if not name:
            prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
            rests = [one.removeprefix(prefix) for one in sorted(objects) if one.startswith(prefix)]
            deep = [rest for rest in rests if delimiter and delimiter in rest]
            items = [self.described(prefix + rest) for rest in rests if rest not in deep]
            folders = sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in deep})
            self.answer(200, {"kind": "storage#objects", "items": items, "prefixes": folders})
        elif name not in objects:
            self.answer(404)
        else:
            self.answer(200, objects[name] if query.get("alt") == "media" else self.described(name))

    def do_POST(self):
        _, query, objects = self.parsed()
        body = self.rfile.read(int(self.headers["Content-Length"]))
        head = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
        metadata, content = (
            p.get_payload(decode=True) for p in message_from_bytes(head + body).get_payload()
        )
        name = json.loads(metadata)["name"]
        if query.get("ifGenerationMatch") == "0" and name in objects:
            self.answer(412)
        else:
            objects[name] = content
            self.answer(200, self.described(name))

    def do_DELETE(self):
        name, _, objects = self.parsed()
        self.answer(404 if objects.pop(name, None) is None else 200)

    def parsed(self):
        url = urlsplit(self.path)
        return (
            unquote(url.path.partition("/o/")[2]),
            dict(parse_qsl(url.query)),
            self.server.objects,
        )

    def described(self, name):
        size = str(len(self.server.objects[name]))
        return {"kind": "storage#object", "bucket": "bucket", "name": name, "size": size}

    def answer(self, status, content=b""):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def lease(monkeypatch):
    """Makes contenders for one folder's lease."""
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    # With credentials or telemetry, gcsfs may query Google's metadata server.
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    made = []
    with HTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.objects = {}
        options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        monkeypatch.setitem(fsspec.config.conf, "gs", options)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield lambda: made.append(Lease(locate("gs://bucket/run[1] x") / ".lease")) or made[-1]
        for one in made:
            with one._renewing:
                one._released.set()
        server.shutdown()


def test_a_lease_is_refused_while_it_is_renewed_and_free_once_released(lease):
    first = lease()
    assert not first.is_held()
    assert first.acquire()
    assert lease().is_held()
    assert not lease().acquire()
    first.release()
    assert not lease().is_held()
    assert lease().acquire()


def test_of_many_that_ask_at_once_one_gets_the_lease(lease, monkeypatch):
    """All see the same last holder, so only the store's exclusive create tells them apart."""
    monkeypatch.setattr(Lease, "_last", lambda _: 0)
    assert [lease().acquire() for _ in range(3)] == [True, False, False]


def test_a_silent_holders_lease_lapses_and_it_can_write_no_more(lease):
    first, second = lease(), lease()
    assert first.acquire()
    with first._renewing:  # As if its machine were suspended.
        assert second.acquire()
    with pytest.raises(StorageError, match="taken over"):
        first.check()
    second.check()


def test_a_contender_that_withdraws_deletes_its_claim(lease, monkeypatch):
    contender = lease()
    monkeypatch.setattr(contender, "_is_unopposed", lambda *_: False)
    assert not contender.acquire()
    assert files_in(contender._folder) == []
