"""The rendezvous of a job that changes size. Whenever a machine leaves or arrives, all hold a new rendezvous.

The machine with the discovery backend's lease coordinates. It alone starts ranks, and only for as long as it has the
lease, so a network partition leaves at most one side training.
"""

import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from dtf.cluster.hosts import list_some
from dtf.errors import DtfError
from dtf.launch.messages import Admission, ElasticJoinRequest, JobFields, JobOver, JobStateFields, Refusal, StandBy
from dtf.launch.recovery.restarts import JobState
from dtf.launch.rendezvous.assignment import (
    NodeInfo,
    RankAssignment,
    accept_admission,
    admit_all,
    held_port,
    keep_numbers,
)
from dtf.launch.rendezvous.discovery import DiscoveryBackend
from dtf.launch.rendezvous.peers import BEAT, ELASTIC_SILENCE
from dtf.launch.rendezvous.waiting_list import Candidate, WaitingList
from dtf.log import get_logger
from dtf.rpc.connection import Connection, allow_connections
from dtf.rpc.listener import Listener

#: With enough machines, how long to wait for one more.
LAST_CALL_S = 5.0

log = get_logger()


class NotNeeded(Exception):
    """The job has ended while this machine stood by."""


class ElasticRendezvous:
    """One machine's part in all the rendezvous of an elastic job, as its coordinator or as a member."""

    def __init__(
        self, member: NodeInfo, discovery: DiscoveryBackend, state: JobState, run_dir: Callable[[], str | None]
    ) -> None:
        assert member.fewest is not None
        self._member, self._fewest, self._discovery = member, member.fewest, discovery
        self._state, self._run_dir = state, run_dir
        self._waiting_list: WaitingList | None = None
        #: The last attempt in which this machine had ranks, and its number then.
        self._last_attempt = -1
        self._last_node: int | None = None
        self._deadline = 0.0
        self._problem = "no machine coordinates it"

    @property
    def can_be_replaced(self) -> bool:
        """Whether the job can go on without this machine."""
        return self._waiting_list is None or self._discovery.is_shared

    @property
    def has_lost_lease(self) -> bool:
        return self._waiting_list is not None and not self._discovery.is_held()

    def newcomers(self, now: float) -> list[str]:
        """On the coordinator: the hosts that wait to join. They are also sent the job's current state."""
        if self._waiting_list is None:
            return []
        self._waiting_list.news = self._state.state_dict(now)
        return [candidate.hello["host"] for candidate in self._waiting_list.candidates]

    @contextmanager
    def join(self) -> Iterator[RankAssignment]:
        """Wait until this machine has ranks in the job. Its connections close at the end of the block."""
        self._deadline = time.monotonic() + self._member.timeout_s
        with ExitStack() as stack:
            while (assignment := self._try_to_join(stack)) is None:
                if time.monotonic() > self._deadline:
                    raise DtfError(
                        f"{socket.gethostname()} has looked for its job for {self._member.timeout_s:g} s, but "
                        f"{self._problem}. {self._discovery.advice}"
                    )
                time.sleep(0.1)
            for peer in assignment.peers.values():
                stack.callback(peer.close)
            self._discovery.note_role(has_ranks=True)
            yield assignment
        self._last_attempt, self._last_node = self._state.attempt, assignment.node
        if self._waiting_list is not None:  # Else those who come back would learn what no longer holds.
            self._waiting_list.news = self._state.state_dict(time.monotonic())

    def close(self, *, is_over: bool) -> None:
        """Leave the job. `is_over` if the job has ended, and not just this machine's part in it."""
        if self._waiting_list is not None:
            if is_over:
                self._discovery.post_end(self._state.launched_at)
            self._waiting_list.close(JobOver(over=True) if is_over else None)
        self._discovery.close(gathered=True)

    def _hello(self) -> ElasticJoinRequest:
        state = self._state.state_dict(time.monotonic())
        return {
            **self._member.join_request(),
            "last_attempt": self._last_attempt,
            "last_node": self._last_node,
            "state": state,
        }

    def _try_to_join(self, stack: ExitStack) -> RankAssignment | None:
        if self._waiting_list is not None and self.has_lost_lease:
            self._waiting_list.close()
            self._discovery.resign()
            self._waiting_list = None
        if self._waiting_list is None:
            found = self._find_job()
            if not isinstance(found, Listener):
                return None if found is None else self._wait(found)
            allow_connections(self._member.nodes + self._member.spares)
            self._waiting_list = WaitingList(found, self._hello())
            if self._discovery.by_hand:
                sizes = f"{self._fewest} to {self._member.nodes}"
                log.info("Waiting on port %d for %s machines.", found.port, sizes)
        candidates = self._gather(self._waiting_list)
        if candidates is None:
            return None
        assignment = self._admit(candidates, stack.enter_context(held_port(None)))
        # Before any rank starts, as one of those that stand by may have to take over the job.
        self._waiting_list.announce(self._state.state_dict(time.monotonic()))
        return assignment

    def _find_job(self) -> Listener | Connection | None:
        launched_at = self._state.launched_at
        try:
            if not (launched_at and self._discovery.has_ended(launched_at)):
                node = None if launched_at and self._discovery.is_shared else self._member.node
                listener = self._discovery.claim(node)
                endpoint = None if listener else self._discovery.read()
                return listener if endpoint is None else self._discovery.connect(endpoint, self._hello(), 1.0)
        except OSError as error:
            self._problem = f"machine 0 does not answer ({error})"
            return None
        except DtfError as error:
            if not launched_at:  # More likely a mistake than an outage.
                raise
            self._problem = str(error).rstrip(".")
            return None
        raise DtfError(f"The job ended while {socket.gethostname()} was cut off from it. See the other machines.")

    def _wait(self, connection: Connection) -> RankAssignment | None:
        """Wait to be admitted. None once the coordinator falls silent."""
        with ExitStack() as stack, suppress(OSError):
            stack.enter_context(closing(connection))
            is_standing_by = False
            answer: StandBy | JobOver | Admission | Refusal
            while True:
                answer = connection.receive(ELASTIC_SILENCE)[0]
                if "news" not in answer:
                    break
                self._deadline = time.monotonic() + self._member.timeout_s
                if answer["news"]:
                    self._adopt_state(answer["news"])
                    if not is_standing_by and self._last_attempt < 0:
                        log.info("The job is running. This machine stands by until it is taken in.")
                    is_standing_by = True
                    if self._last_attempt < self._state.attempt:
                        self._discovery.note_role(has_ranks=False)
                with suppress(OSError):  # Its last message may be on the way.
                    connection.send(BEAT)
            if "over" in answer:
                raise NotNeeded
            if "refused" not in answer and answer["state"]:
                self._adopt_state(answer["state"])
            assignment = accept_admission(answer, connection)
            stack.pop_all()
            return assignment
        return None

    def _adopt_state(self, theirs: JobStateFields) -> None:
        if self._last_attempt >= 0 and theirs["run_dir"] != self._state.run_dir:
            text = "Another machine has started the job anew, in %s. To go on with the run before: --run-dir %s"
            log.warning(text, theirs["run_dir"], self._state.run_dir)
        self._state.load_state_dict(theirs, time.monotonic())

    def _gather(self, waiting_list: WaitingList) -> list[Candidate] | None:
        """On the coordinator: wait for enough machines. None if the lease has been lost meanwhile."""
        began_at, most = time.monotonic(), self._member.nodes - 1
        waiting_list.call_roll()
        while not self.has_lost_lease:
            candidates, now = waiting_list.candidates, time.monotonic()
            for candidate in candidates:
                # A machine that stood by has the news of up to a second before the end of the attempt.
                knows_more = self._last_attempt < candidate.hello["last_attempt"] == self._state.attempt
                is_same_launch = candidate.hello["state"]["launched_at"] == self._state.launched_at
                if self._state.is_behind(candidate.hello["state"]) or (knows_more and is_same_launch):
                    self._state.load_state_dict(candidate.hello["state"], candidate.came_at)
            is_complete = waiting_list.has_all_answers and self._is_complete(
                [candidate.hello for candidate in candidates]
            )
            is_late = now > max([began_at, *(candidate.came_at for candidate in candidates)]) + LAST_CALL_S
            if (is_complete or is_late) and (taken := waiting_list.take(self._fewest - 1, most)) is not None:
                return taken
            if now > self._deadline and len(candidates) < self._fewest - 1:
                hosts = [socket.gethostname(), *(candidate.hello["host"] for candidate in candidates)]
                problem = (
                    f"The job needs {self._fewest} machines, but for {self._member.timeout_s:g} s it has had only "
                    f"{list_some(hosts)}. {self._discovery.advice}"
                )
                waiting_list.close(Refusal(refused=problem))
                self._waiting_list = None
                raise DtfError(problem)
            time.sleep(0.02)
        return None

    def _is_complete(self, hellos: list[ElasticJoinRequest]) -> bool:
        """Whether all who have a claim to a place have come. A spare that is quicker must not take theirs."""
        if self._state.survivors:
            last_attempts = [self._last_attempt, *(hello["last_attempt"] for hello in hellos)]
            return last_attempts.count(self._state.attempt) >= self._state.survivors
        spares = 0 if self._state.launched_at else self._member.spares
        return len(hellos) >= self._member.nodes + spares - 1

    def _wanted_number(self, hello: ElasticJoinRequest) -> int | None:
        if not self._state.launched_at:
            return hello["node"]
        return hello["last_node"] if hello["last_attempt"] == self._state.attempt else None

    def _admit(self, candidates: list[Candidate], port: int) -> RankAssignment:
        state = self._state
        candidates.sort(key=lambda candidate: (candidate.hello["node"] or 0, candidate.hello["host"]))
        numbers = keep_numbers([self._wanted_number(candidate.hello) for candidate in candidates])
        by_number = dict(zip(numbers, candidates, strict=True))
        if state.launched_at:
            state.attempt += 1
        else:
            state.launched_at, state.run_dir = time.time(), self._run_dir()
            state.job_id = self._member.job_id or secrets.token_hex(8)
        state.survivors = len(candidates)  # Until a verdict says more, it is this machine that they will have lost.
        others = {by_number[number].connection: by_number[number].hello for number in sorted(numbers)}
        assert state.job_id is not None
        job = JobFields(job_id=state.job_id, run_dir=state.run_dir, port=port)
        return admit_all(self._hello(), others, job, state.state_dict(time.monotonic()))
