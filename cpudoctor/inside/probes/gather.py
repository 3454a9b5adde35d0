"""Brings every rank's bytes, read from standard input, to rank 0.

A roll call through the job's store comes first, since gloo cannot say who is missing.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import socket
import sys
import time
from datetime import timedelta
from typing import Any, Callable

from ..say import describe

Send = Callable[..., None]


def main(request: dict[str, Any], send: Send) -> None:
    payload = sys.stdin.buffer.read()
    try:
        send(stage="import")
        torch: Any = importlib.import_module("torch")
        dist: Any = importlib.import_module("torch.distributed")
        if not (dist.is_available() and dist.is_gloo_available()):
            raise ImportError("this build of torch has no gloo")
        send(stage="connect")
        store = _connect(dist, request)
        send(stage="roll call")
        missing = _roll_call(store, request, send)
        send(missing=missing)
        if not missing:
            send(stage="gather")
            for rank, data in enumerate(_gather(torch, dist, store, request, payload)):
                send(**{f"rank {rank}": data.decode("ascii")})
            send(gathered=True)
            # No rank may leave while its bytes are on their way. The first to leave breaks this.
            with contextlib.suppress(RuntimeError):
                dist.barrier()
    except BaseException as error:
        send(error=describe(error)[-1])


def _wait(condition: Callable[[], object], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.02
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    return True


def _connect(dist: Any, request: dict[str, Any]) -> Any:
    address, port, seconds = request["address"], request["port"], request["timeout"]
    serves = request["rank"] == 0 and not request["agent_store"]
    errors: list[OSError] = []

    def listening() -> bool:
        try:
            socket.create_connection((address, port), min(seconds, 5)).close()
        except OSError as error:
            errors[:] = [error]
            return False
        return True

    # torch's own attempts last about twice as long as it is told.
    if not serves and not _wait(listening, seconds):
        raise errors[0]
    options = {"wait_for_workers": False}
    # Some builds for Windows default to a server that they lack. torch 2.0 has no such choice.
    classic = sys.platform == "win32" or os.environ.get("USE_LIBUV") == "0"
    if classic and "use_libuv" in (dist.TCPStore.__init__.__doc__ or ""):
        options["use_libuv"] = False
    limit = timedelta(seconds=seconds)
    store = dist.TCPStore(address, port, request["size"], serves, limit, **options)
    # torchrun's store outlives its workers, with the keys of any earlier check.
    prefix = f"cpudoctor/{request['attempt']}"
    turn = store.add(f"{prefix}/turns of {request['rank']}", 1)
    return dist.PrefixStore(f"{prefix}/{turn}", store)


def _roll_call(store: Any, request: dict[str, Any], send: Send) -> list[int]:
    """The ranks that did not come. Rank 0 decides, so that all agree."""
    rank, size, seconds = request["rank"], request["size"], request["timeout"]

    def counter(key: str) -> int:
        return int(store.add(key, 0))

    store.add(f"here {rank}", 1)
    store.add("arrived", 1)
    if rank == 0:
        everyone = _wait(lambda: counter("arrived") >= size, seconds)
        missing = [] if everyone else [r for r in range(size) if not counter(f"here {r}")]
        store.set("missing", json.dumps(missing))
        store.add("decided", 1)
        # The store may end with this process.
        _wait(lambda: counter("told") >= size - len(missing) - 1, 2)
        return missing
    if not _wait(lambda: counter("here 0"), seconds):
        return [0]
    send(stage="verdict")
    if not _wait(lambda: counter("decided"), seconds + 2):
        return [0]
    missing = json.loads(store.get("missing"))
    with contextlib.suppress(RuntimeError):
        store.add("told", 1)
    return list(missing)


def _gather(
    torch: Any, dist: Any, store: Any, request: dict[str, Any], payload: bytes
) -> list[bytearray]:
    """As plain bytes: gather_object would unpickle whatever a peer sends."""
    rank, size = request["rank"], request["size"]
    limit = timedelta(seconds=request["timeout"])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    longest = torch.tensor([len(payload)])
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    length = int(longest)
    if length > request["limit"]:
        raise ValueError(f"a rank's report has {length} bytes, and the limit is {request['limit']}")
    own = bytearray(payload.ljust(length))
    received = [bytearray(length) for _ in range(size if rank == 0 else 0)]
    views = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in (own, *received)]
    dist.gather(views[0], views[1:] or None, dst=0)
    return received
