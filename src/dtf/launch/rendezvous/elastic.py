"""The rendezvous of a job that changes size. Whenever a machine goes or comes, all gather anew.

Whoever holds the board coordinates. It alone starts ranks, and only for as long as it holds it, so a partition
leaves at most one side training.
"""

import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from dtf.cluster.hosts import list_some
from dtf.errors import DtfError
from dtf.launch.boards import Board
from dtf.launch.lobby import Guest, Lobby
from dtf.launch.past import Past
from dtf.launch.peers import BEAT, ELASTIC_SILENCE
from dtf.launch.seats import Hello, Member, Seat, held_port, seat_all, take_seat
from dtf.link.door import Door, knock
from dtf.link.wire import Connection, allow_connections
from dtf.log import get_logger

#: With enough machines, how long to wait for one more.
LAST_CALL_S = 5.0

log = get_logger()


class NotNeeded(Exception):
    """The job has ended while this machine stood by."""


class Elastic:
    def __init__(self, member: Member, board: Board, past: Past, run_dir: Callable[[], str | None]) -> None:
        assert member.fewest is not None
        self._member, self._fewest, self._board, self._past, self._run_dir = member, member.fewest, board, past, run_dir
        self._lobby: Lobby | None = None
        #: The last attempt in which this machine had ranks.
        self._sat_in = -1
        self._deadline = 0.0
        self._problem = "no machine coordinates it"

    @property
    def can_be_replaced(self) -> bool:
        return self._lobby is None or self._board.is_shared

    @property
    def is_deposed(self) -> bool:
        return self._lobby is not None and not self._board.is_held()

    def newcomers(self, now: float) -> list[str]:
        """On the coordinator: the hosts that wait, which are also told the news."""
        if self._lobby is None:
            return []
        self._lobby.news = self._past.tell(now)
        return [guest.hello["host"] for guest in self._lobby.guests]

    @contextmanager
    def seat(self) -> Iterator[Seat]:
        self._deadline = time.monotonic() + self._member.timeout_s
        with ExitStack() as stack:
            while (seat := self._try_for_seat(stack)) is None:
                if time.monotonic() > self._deadline:
                    raise DtfError(
                        f"{socket.gethostname()} has looked for its job for {self._member.timeout_s:g} s, but "
                        f"{self._problem}. {self._board.advice}"
                    )
                time.sleep(0.1)
            for peer in seat.peers.values():
                stack.callback(peer.close)
            yield seat
        self._sat_in = self._past.attempt
        if self._lobby is not None:  # Else those who come back would learn what no longer holds.
            self._lobby.news = self._past.tell(time.monotonic())

    def close(self, *, is_over: bool) -> None:
        """`is_over` if the job has ended, and not just this machine's part in it."""
        if self._lobby is not None:
            if is_over:
                self._board.post_end(self._past.launched_at)
            self._lobby.close({"over": True} if is_over else None)
        self._board.close(gathered=True)

    def _hello(self) -> Hello:
        return {**self._member.hello(), "sat_in": self._sat_in, "past": self._past.tell(time.monotonic())}

    def _try_for_seat(self, stack: ExitStack) -> Seat | None:
        if self._lobby is not None and self.is_deposed:
            self._lobby.close()
            self._board.resign()
            self._lobby = None
        if self._lobby is None:
            found = self._find_job()
            if not isinstance(found, Door):
                return None if found is None else self._wait(found)
            allow_connections(self._member.nodes)
            self._lobby = Lobby(found, self._hello())
            if self._board.by_hand:
                sizes = f"{self._fewest} to {self._member.nodes}"
                log.info("Waiting on port %d for %s machines.%s", found.port, sizes, self._board.caution)
        guests = self._gather(self._lobby)
        return None if guests is None else self._seat(guests, stack.enter_context(held_port(None)))

    def _find_job(self) -> Door | Connection | None:
        launched_at = self._past.launched_at
        try:
            if not (launched_at and self._board.has_ended(launched_at)):
                door = self._board.claim(None if launched_at and self._board.is_shared else self._member.node)
                invitation = None if door else self._board.read()
                return door if invitation is None else knock(invitation, self._hello(), 1.0)
        except OSError as error:
            self._problem = f"machine 0 does not answer ({error})"
            return None
        except DtfError as error:
            if not launched_at:  # More likely a mistake than an outage.
                raise
            self._problem = str(error).rstrip(".")
            return None
        raise DtfError(f"The job ended while {socket.gethostname()} was cut off from it. See the other machines.")

    def _wait(self, line: Connection) -> Seat | None:
        """For as long as the coordinator is heard from."""
        with ExitStack() as stack, suppress(OSError):
            stack.enter_context(closing(line))
            is_standing_by = False
            while "news" in (answer := line.receive(ELASTIC_SILENCE)[0]):
                self._deadline = time.monotonic() + self._member.timeout_s
                if answer["news"]:
                    self._learn(answer["news"])
                    if not is_standing_by and self._sat_in < 0:
                        log.info("The job is running. This machine stands by until it is taken in.")
                    is_standing_by = True
                with suppress(OSError):  # Its farewell may be on the way.
                    line.send(BEAT)
            if "over" in answer:
                raise NotNeeded
            if "past" in answer:
                self._learn(answer.pop("past"))
            seat = take_seat(answer, line)
            stack.pop_all()
            return seat
        return None

    def _learn(self, told: dict[str, Any]) -> None:
        if self._sat_in >= 0 and told["run_dir"] != self._past.run_dir:
            text = "Another machine has started the job anew, in %s. To go on with the run before: --run-dir %s"
            log.warning(text, told["run_dir"], self._past.run_dir)
        self._past.learn(told, time.monotonic())

    def _gather(self, lobby: Lobby) -> list[Guest] | None:
        """None if the board has been lost meanwhile."""
        began_at, most = time.monotonic(), self._member.nodes - 1
        while not self.is_deposed:
            guests, now = lobby.guests, time.monotonic()
            for guest in guests:
                if self._past.is_behind(guest.hello["past"]):
                    self._past.learn(guest.hello["past"], guest.came_at)
            returned = [self._sat_in, *(guest.hello["sat_in"] for guest in guests)].count(self._past.attempt)
            is_complete = 0 < self._past.survivors <= returned or len(guests) >= most
            is_late = now > max([began_at, *(guest.came_at for guest in guests)]) + LAST_CALL_S
            if (is_complete or is_late) and (taken := lobby.take(self._fewest - 1, most)) is not None:
                return taken
            if now > self._deadline and len(guests) < self._fewest - 1:
                hosts = [socket.gethostname(), *(guest.hello["host"] for guest in guests)]
                problem = (
                    f"The job needs {self._fewest} machines, but for {self._member.timeout_s:g} s it has had only "
                    f"{list_some(hosts)}. {self._board.advice}"
                )
                lobby.close({"refused": problem})
                self._lobby = None
                raise DtfError(problem)
            time.sleep(0.02)
        return None

    def _seat(self, guests: list[Guest], port: int) -> Seat:
        past = self._past
        if past.launched_at:
            past.attempt += 1
        else:
            past.launched_at, past.run_dir = time.time(), self._run_dir()
            past.job_id = self._member.job_id or secrets.token_hex(8)
        past.survivors = len(guests)  # Until a verdict says more, it is this machine that they will have lost.
        guests.sort(key=lambda guest: (guest.hello["node"] or 0, guest.hello["host"]))
        others = {guest.line: guest.hello for guest in guests}
        job = {"job_id": past.job_id, "run_dir": past.run_dir, "port": port}
        return seat_all(self._hello(), others, job, {"past": past.tell(time.monotonic())})
