"""Fork Ray's workers from a server that has imported PyTorch, which saves each of them seconds.

Ray starts a worker as usual. That process sends its arguments, environment and streams to the
server, and waits. The server's fork runs Ray's own worker script with them, and imports Ray
itself. If either of the two processes ends, so does the other.
"""

import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from importlib.machinery import PathFinder

PRELOADED = ["orchestrator.actor.worker", "orchestrator.search.trial"]


def hand_over(address):
    """Have a fork do this process's work, and end when it does."""
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"!"], [0, 1, 2])
        state = sys.orig_argv[1:], sys.path, dict(os.environ), os.getcwd()  # noqa: PTH109
        server.sendall(json.dumps(state).encode() + b"\n")
        server.recv(1)
    os._exit(0)


def serve(listener):
    """Fork for each connection, until standard input is closed. Only a fork returns."""
    for name in PRELOADED:
        importlib.import_module(name)
    assert "ray" not in sys.modules, "Ray reads its settings on import, so a fork must import it"
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Ended forks need no waiting for.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection = listener.accept()[0]
        if not os.fork():
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def run_worker(connection):
    os.setsid()  # Ray may end a worker's whole process group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    sys.argv, sys.path[:], environment, folder = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    first = PathFinder.find_spec("orchestrator")
    if first and first.origin != sys.modules["orchestrator"].__file__:
        # The driver has sent its own copy of multiswag, and the worker must use that.
        for name in [n for n in sys.modules if n.split(".")[0] in ("members", "orchestrator")]:
            del sys.modules[name]

    def end_with_the_other():
        connection.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=end_with_the_other, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    run_worker(serve(socket.socket(fileno=int(sys.argv[1]))))
