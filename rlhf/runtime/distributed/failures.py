"""When one rank dies or raises, every rank ends with its error.

A rank that is blocked in a collective cannot be interrupted, and under NCCL it does not notice a dead peer. So a thread
listens to the other ranks, and ends the process. Only an error that all ranks come to is raised in the ordinary way.
If the lost rank only samples, the trainers first get time to save.
"""

import json
import logging
import os
import secrets
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeVar

from rlhf.errors import Interrupted, TrainingError, UserError
from rlhf.types import Record

if TYPE_CHECKING:
    from torch.distributed import Store


logger = logging.getLogger(__name__)

T = TypeVar("T")

GRACE_SECONDS = 10.0
"""How long a rank that has raised waits for all others to come to the same error."""
START_SECONDS = 30 * 60.0
"""How long ranks wait for one that has not started."""
REPORT_SECONDS = 2 * 60.0
"""The same for a rank that has already failed, and only wants to tell the others."""
SAVE_SECONDS = 30 * 60.0
"""How long trainers that have lost a sampling process get to finish their step and save."""
SHOW_CURSOR = "\x1b[?25h"
# A machine that has not answered for a minute is gone.
KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 60_000}
GREETING_SECONDS = 10


class ControlChannel:
    """A connection from every rank to rank 0, apart from the collectives. What one rank sends, all others receive.

    The kernel closes it when a process dies, and probes it for a machine that has gone. Heartbeats from a thread would
    need Python's lock, which a healthy rank can hold for minutes.
    """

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
            threading.Thread(target=self._read, args=(rank, lines), name="rlhf-control", daemon=True).start()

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
            self.store.set("channel", f"{listener.getsockname()[1]} {token}")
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
        port, token = self.store.get("channel").decode().split()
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


class RankFailure(NamedTuple):
    summary: str
    report: str
    exit_code: int


class _Watch:
    def __init__(self) -> None:
        self.channel: ControlChannel | None = None
        self.has_tried_to_join = False
        self.changed = threading.Condition()
        self.depth = 0
        self.command = 0
        """Counts the outermost `ending_together` blocks. All ranks go through the same ones."""
        self.agreements = 0
        """The errors that all ranks have come to in this command. A study goes on after one."""
        self.shared_values = 0
        """The calls of `from_first_rank` in this command. Each needs its own key in the store."""
        self.failures: dict[tuple[int, int], dict[int, RankFailure]] = defaultdict(dict)
        """By command and agreements so far, and then by rank."""
        self.finished: dict[int, int] = {}
        """Each rank's latest finished command. One that exits after that has not died."""
        self.gone: list[int] = []
        self.verdict: tuple[str, int] | None = None
        """What another rank has ended with."""
        self.samplers: Container[int] = ()
        self.loss: RankFailure | None = None
        """Of a sampling process. The other ranks then live only until the trainers have saved."""

    def join(self, patience: float) -> None:
        if self.has_tried_to_join or not has_other_ranks():
            return
        self.has_tried_to_join = True
        self.channel = ControlChannel(self._receive, patience)
        self.channel.listen()
        threading.Thread(target=self._watch, args=(self.channel,), name="rlhf-failures", daemon=True).start()

    def enter(self) -> None:
        with self.changed:
            if not self.depth:
                self.command += 1
                self.agreements = self.shared_values = 0
                self.samplers = ()
            self.depth += 1
            self.changed.notify_all()

    def leave(self) -> None:
        with self.changed:
            self.depth -= 1
        if self.channel and not self.depth:
            self.channel.send({"finished": self.command, "rank": self.channel.rank})

    def report(self, error: BaseException) -> None:
        """Returns if all ranks have come to this error. Otherwise the watching thread ends the process."""
        if not isinstance(error, KeyboardInterrupt):
            with suppress(TrainingError):  # The first error is the one to show.
                self.join(REPORT_SECONDS)
        if not (channel := self.channel):
            return
        failure = _describe(error, f"Rank {channel.rank} on {channel.hosts[channel.rank]}")
        if isinstance(error, KeyboardInterrupt):
            self._end(channel, failure.report, failure.exit_code)
        message = {"failure": failure, "rank": channel.rank, "when": (self.command, self.agreements)}
        channel.send(message)
        self._receive(message)
        with self.changed:
            self.changed.wait_for(lambda: _agree(self._open_failures, channel.count))
            self.agreements += 1
            self.changed.notify_all()

    @property
    def _open_failures(self) -> dict[int, RankFailure]:
        return self.failures[self.command, self.agreements]

    def _receive(self, message: Record) -> None:
        with self.changed:
            if "failure" in message:
                command, agreements = message["when"]
                self.failures[command, agreements][message["rank"]] = RankFailure(*message["failure"])
            elif "finished" in message:
                self.finished[message["rank"]] = message["finished"]
            elif "gone" in message:
                self.gone.append(message["gone"])
            else:
                self.verdict = self.verdict or (message["verdict"], message["exit_code"])
            self.changed.notify_all()

    def _watch(self, channel: ControlChannel) -> NoReturn:
        deadlines: dict[tuple[int, int], float] = {}
        with self.changed:
            while True:
                if not self.depth:  # The process is the caller's again.
                    self.changed.wait()
                    continue
                if self.verdict:
                    self._end(channel, *self.verdict)
                for rank in self.gone:
                    if self.finished.get(rank, 0) < self.command:
                        self._lose(channel, rank, RankFailure("", _death_report(rank, channel.hosts[rank]), 1))

                failures = self._open_failures
                if not failures or _agree(failures, channel.count):
                    self.changed.wait()
                    continue
                deadline = deadlines.setdefault((self.command, self.agreements), time.monotonic() + GRACE_SECONDS)
                if len(failures) == channel.count or time.monotonic() >= deadline:
                    self._lose(channel, *next(iter(failures.items())))
                self.changed.wait(deadline - time.monotonic())

    def _lose(self, channel: ControlChannel, rank: int, failure: RankFailure) -> NoReturn:
        def trainers_have_ended() -> bool:
            return bool(self.verdict) or any(one not in self.samplers for one in (*self._open_failures, *self.gone))

        if rank in self.samplers:
            self.loss = failure
            self.changed.notify_all()
            self.changed.wait_for(trainers_have_ended, SAVE_SECONDS)
        self._end(channel, failure.report, failure.exit_code)

    def _end(self, channel: ControlChannel, report: str, exit_code: int) -> NoReturn:
        try:
            channel.send({"verdict": report, "exit_code": exit_code})
            logger.error("%s\nAll ranks stop here. The run's checkpoints are intact.", report)
            if sys.stderr.isatty():
                sys.stderr.write(SHOW_CURSOR)  # The progress bar has hidden it.
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            os._exit(exit_code)


_watch = _Watch()


def join_ranks() -> None:
    """Comes before the process group, whose start would wait for a rank that has already failed."""
    _watch.join(START_SECONDS)


@contextmanager
def ending_together() -> Iterator[None]:
    """Every rank enters this. It may be nested, and an inner one reports an error before anything slow is closed."""
    _watch.enter()
    try:
        yield
    except Interrupted:  # The ranks have agreed on it.
        raise
    except BaseException as error:
        if not hasattr(error, "rlhf_is_reported"):
            _watch.report(error)
            vars(error)["rlhf_is_reported"] = True
        raise
    finally:
        _watch.leave()


def outlive(samplers: Container[int]) -> None:
    """Every rank calls this. If one of these ranks fails, the others end only once a trainer has."""
    _watch.samplers = samplers


def unless_a_sampler_is_lost(collective: Callable[[], T]) -> T:
    """Runs a CPU collective with the samplers on a thread, which is left behind if one of them has failed."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(collective())
        except Exception as error:
            outcome.set_exception(error)
        with _watch.changed:
            _watch.changed.notify_all()

    with _watch.changed:
        if not _watch.loss:
            threading.Thread(target=run, name="rlhf-samplers", daemon=True).start()
        _watch.changed.wait_for(lambda: _watch.loss or outcome.done())
        if not _watch.loss and isinstance(outcome.exception(), RuntimeError):  # gloo may notice a death first.
            _watch.changed.wait_for(lambda: _watch.loss, GRACE_SECONDS)
    if _watch.loss:
        raise TrainingError(_watch.loss.report)
    return outcome.result()


def from_first_rank(read: Callable[[], Record]) -> Record:
    """JSON values that only rank 0 may be able to read, and that are needed before there is a process group."""
    join_ranks()
    if not (channel := _watch.channel):
        return read()
    _watch.shared_values += 1
    key = f"value/{_watch.command}/{_watch.shared_values}"
    if channel.rank == 0:
        try:
            channel.store.set(key, json.dumps({"value": read()}))
        except UserError as error:
            channel.store.set(key, json.dumps({"error": str(error)}))
    answer = json.loads(channel.store.get(key))
    if "error" in answer:
        raise UserError(answer["error"])
    return answer["value"]


def _agree(failures: dict[int, RankFailure], count: int) -> bool:
    return len(failures) == count and len({failure.summary for failure in failures.values()}) == 1


def _describe(error: BaseException, who: str) -> RankFailure:
    summary = f"{type(error).__name__}: {error}"
    if isinstance(error, UserError | TrainingError):
        return RankFailure(summary, f"{who} failed: {error}", 2 if isinstance(error, UserError) else 1)
    if isinstance(error, KeyboardInterrupt):
        return RankFailure(summary, f"{who} was interrupted.", 130)
    return RankFailure(summary, f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}", 1)


def _death_report(rank: int, host: str) -> str:
    return (
        f"Rank {rank} on {host} has died, or its machine cannot be reached. "
        "A process that ends without a word was often killed for want of memory."
    )


def has_other_ranks() -> bool:
    is_described = all(name in os.environ for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"))
    return is_described and int(os.environ.get("WORLD_SIZE", "1")) > 1
