"""A connection from every rank to rank 0, apart from the collectives. What one rank sends, all others receive.

The kernel closes it when a process dies, and probes it for a machine that has gone. Heartbeats from a thread would
need Python's lock, which a healthy rank can hold for minutes.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from rlhf.errors import TrainingError
from rlhf.types import Record

if TYPE_CHECKING:
    from torch.distributed import Store

# A machine that has not answered for a minute is gone.
KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 60_000}
GREETING_SECONDS = 10


def has_other_ranks() -> bool:
    is_described = all(name in os.environ for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"))
    return is_described and int(os.environ.get("WORLD_SIZE", "1")) > 1


class Lifeline:
    def __init__(self, receive: Callable[[Record], None], patience: float) -> None:
        """Waits up to `patience` seconds for all ranks. A closed connection is received as `{"gone": rank}`."""
        self.rank, self.count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._receive = receive
        self._sending = threading.Lock()
        self._peers: dict[int, tuple[socket.socket, socket.SocketIO]] = {}
        address = os.environ["MASTER_ADDR"]
        try:
            self.store = _rendezvous_store(address, self.rank, patience)
            if self.rank == 0:
                self._accept(address, time.monotonic() + patience)
            else:
                self._connect(address, patience)
            self.hosts = [self.store.get(f"host/{rank}").decode() for rank in range(self.count)]
        except (OSError, RuntimeError) as error:
            self._close()
            raise TrainingError(
                f"The {self.count} ranks did not all meet at {address}: {error}. See that each has started, and "
                "that no firewall stands between the machines."
            ) from error
        os.register_at_fork(after_in_child=self._close)  # A child would keep a dead rank's connection open.

    def listen(self) -> None:
        for rank, (connection, lines) in self._peers.items():
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # The process may exit right after.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in KEEPALIVE.items():
                if hasattr(socket, name):  # Linux has them all.
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            threading.Thread(target=self._read, args=(rank, lines), name="rlhf-lifeline", daemon=True).start()

    def send(self, message: Record, *, but_not_to: int | None = None) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._sending:
            for rank, (connection, _) in self._peers.items():
                if rank != but_not_to:
                    with suppress(OSError):  # Its reader reports that it has gone.
                        connection.sendall(line)

    def _read(self, rank: int, lines: socket.SocketIO) -> None:
        def deliver(message: Record) -> None:
            self.send(message, but_not_to=rank)  # Only rank 0 has further peers.
            self._receive(message)

        with suppress(OSError, ValueError):
            for line in lines:
                deliver(json.loads(line))
        deliver({"gone": rank})

    def _accept(self, address: str, deadline: float) -> None:
        """The token keeps out whatever else may find the port, such as a cluster's scanner."""
        token = secrets.token_hex(16)
        greetings = {f"{token} {rank}\n".encode(): rank for rank in range(1, self.count)}
        with _listener(address, self.count) as listener:
            self.store.set("lifeline", f"{listener.getsockname()[1]} {token}")
            while greetings:
                listener.settimeout(max(deadline - time.monotonic(), 0.01))
                try:
                    connection, _ = listener.accept()
                except TimeoutError:
                    raise TimeoutError(f"rank {min(greetings.values())} never came") from None
                connection.settimeout(GREETING_SECONDS)
                lines = connection.makefile("rb", buffering=0)
                with suppress(OSError, KeyError):
                    self._peers[greetings.pop(lines.readline(100))] = connection, lines
        self.send({})

    def _connect(self, address: str, patience: float) -> None:
        port, token = self.store.get("lifeline").decode().split()
        connection = socket.create_connection((address, int(port)), timeout=patience)
        lines = connection.makefile("rb", buffering=0)
        self._peers[0] = connection, lines
        connection.sendall(f"{token} {self.rank}\n".encode())
        if not lines.readline():
            raise ConnectionError("rank 0 stopped waiting for the others")

    def _close(self) -> None:
        for connection, lines in self._peers.values():
            lines.close()
            connection.close()
        self._peers = {}


def _rendezvous_store(address: str, rank: int, patience: float) -> "Store":
    """The one that torch.distributed is about to use. torchrun serves it, and with no launcher rank 0 does."""
    from torch.distributed import PrefixStore, TCPStore

    serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    port, timeout = int(os.environ["MASTER_PORT"]), timedelta(seconds=patience)
    shared = TCPStore(address, port, is_master=serves, timeout=timeout, wait_for_workers=False, multi_tenant=True)
    store = PrefixStore(f"rlhf/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", shared)
    store.set(f"host/{rank}", socket.gethostname())
    return store


def _listener(address: str, backlog: int) -> socket.socket:
    """On every interface, as the store listens, since a machine often resolves its own name to loopback."""
    if address in ("127.0.0.1", "localhost"):
        return socket.create_server(("127.0.0.1", 0), backlog=backlog)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, backlog=backlog, dualstack_ipv6=True)
    return socket.create_server(("", 0), backlog=backlog)
