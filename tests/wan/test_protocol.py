"""The round protocol under simulated faults: the server's real ledger, and the islands' real transfers and dealing.

An island's "gradient" is the list of the places that it was dealt, so a step is right if it adds up to each place once.
"""

import hashlib
import heapq
import itertools
import json
import random
from collections import Counter

import pytest

from dtf.pool.server.open_round import OpenRound
from dtf.rpc.island import Seat
from dtf.wan import protocol
from dtf.wan.membership import MemberStats
from dtf.wan.protocol import Label, Transfers

pytestmark = pytest.mark.slow

SAMPLES, PATIENCE_S, SILENCE_S, RETRY_S, FAULTS_END_S = 12, 2.0, 4.0, 0.7, 8.0


class Server:
    """Its outcomes and files outlast a crash."""

    def __init__(self, world, founders):
        self.world, self.founders, self.outcomes, self.files = world, founders, [], {}
        self.start()

    def start(self):
        members = self.outcomes[-1].members if self.outcomes else self.founders
        self.ledger, self.is_up = OpenRound(len(self.outcomes), members, "elastic"), True

    def look(self):
        gone = {island.seat.island for island in self.world.islands if island.died_at + SILENCE_S < self.world.now}
        if self.is_up and (outcome := self.ledger.judge(gone, self.world.now)):
            self.outcomes.append(outcome)
            self.ledger.advance(outcome, self.world.now)

    def wants(self, island, number):
        return number == self.ledger.number and self.ledger.awaits(island)

    def receive(self, number, label, offset, data):
        if self.wants(label.island, number):
            held = self.files.setdefault((number, label.island), bytearray())
            held += data * (offset == len(held))
            if len(held) < label.size:
                return len(held)
            if hashlib.sha256(held).hexdigest() != label.checksum:
                held.clear()
                return 0
            self.ledger.hand_in(label, "elastic", PATIENCE_S, self.world.now)
            self.look()
        return label.size

    def frames(self, seat, number, wish):
        if wish["has_sent"] and self.wants(seat.island, number):
            return [({"lacks": True}, b"")]
        if number == self.ledger.number:
            self.ledger.request_join(seat)
            self.look()
        found = [
            ({"island": island, "offset": (have := wish["have"].get(island, 0))}, bytes(held[have:]))
            for island in range(len(self.world.islands))
            if island != seat.island and (held := self.files.get((number, island)))
        ]
        return found + [({"outcome": outcome.to_json()}, b"") for outcome in self.outcomes[number : number + 1]]


class Island:
    def __init__(self, world, seat):
        self.world, self.seat, self.died_at, self.speed = world, seat, float("inf"), world.random.uniform(10, 100)
        self.members, self.stats, self.gaps, self.total = world.founders, MemberStats(), [range(SAMPLES)], Counter()
        self.applied, self.steps, self.transfers = [], 0, None

    def begin(self):
        self.transfers, self.dealt = None, self.stats.assign(self.gaps[0], 1, self.members)
        mine, blob = self.dealt.get(self.seat.island), None
        if mine is not None:
            blob = json.dumps([self.steps, list(mine), self.speed]).encode()
        stall_s = 2 * PATIENCE_S * self.world.befalls(0.05)
        self.world.after(len(mine or ()) / self.speed + stall_s, self.set_out, Transfers(self.seat.island, blob))

    def set_out(self, transfers):
        self.transfers, number = transfers, len(self.applied)
        self.send(transfers, number)
        self.fetch(transfers, number)

    def is_at(self, transfers):
        return self.transfers is transfers and self.died_at > self.world.now

    def send(self, transfers, number):
        if self.is_at(transfers) and (piece := transfers.next_piece()):
            offset, data = piece
            if self.world.befalls(0.2):
                data = data[: self.world.random.randint(0, len(data))]
            elif self.world.befalls(0.02):
                data = data[::-1]

            def hear(have):
                transfers.on_receipt(have)
                self.send(transfers, number)

            self.world.request(lambda: self.world.server.receive(number, transfers.label, offset, data), hear)

    def fetch(self, transfers, number):
        wish = transfers.download_request()

        def hear(frames):
            if not self.is_at(transfers):
                return
            frames = frames or []
            for frame in frames[: self.world.random.randint(0, len(frames))] if self.world.befalls(0.2) else frames:
                try:
                    transfers.on_frame(*frame)
                except protocol.Damaged:
                    self.died_at = self.world.now
                    return
                if "lacks" in frame[0]:
                    self.send(transfers, number)
            self.apply() if transfers.outcome else self.world.after(0.3, self.fetch, transfers, number)

        self.world.request(lambda: self.world.server.frames(self.seat, number, wish), hear)

    def apply(self):
        blobs = {island: json.loads(blob) for island, blob in self.transfers.blobs()}
        self.applied.append((list(blobs.items()), self.transfers.outcome.members))
        for step, places, _ in blobs.values():
            assert step == self.steps
            self.total.update(places)
        self.gaps = self.gaps[1:] + [places for island, places in self.dealt.items() if places and island not in blobs]
        self.members = self.transfers.outcome.members
        self.stats.update_speeds({island: speed for island, (_, _, speed) in blobs.items()}, self.members)
        if not self.gaps:
            assert self.total == Counter(range(SAMPLES))
            self.steps, self.gaps, self.total = self.steps + 1, [range(SAMPLES)], Counter()
        self.begin()


class World:
    def __init__(self, seed):
        self.random, self.now, self._events, self._order = random.Random(seed), 0.0, [], itertools.count()
        self.founders = [
            Seat(number, f"w{number}", self.random.randint(1, 3)) for number in range(self.random.randint(1, 4))
        ]
        self.server, self.islands, self.seen = Server(self, self.founders), [], Counter()
        self._severity = self.random.random()
        for seat in self.founders:
            self.add(seat)
        self.tick()

    def add(self, seat=None):
        self.islands.append(Island(self, seat or Seat(len(self.islands), "late", 1)))
        self.islands[-1].begin()

    @property
    def alive(self):
        return [island for island in self.islands if island.died_at > self.now]

    def befalls(self, chance):
        return self.now < FAULTS_END_S and self.random.random() < chance * self._severity

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def request(self, serve, hear):
        """`hear` is called once: with the first answer, or with None."""
        waiting = [hear]

        def answer(value):
            if waiting:
                waiting.pop()(value)

        def arrive():
            if self.server.is_up:
                value = serve()
                if not self.befalls(0.15):
                    self.after(self.delay(), answer, value)

        for _ in range(0 if self.befalls(0.15) else 1 + self.befalls(0.2)):
            self.after(self.delay(), arrive)
        self.after(RETRY_S, answer, None)

    def delay(self):
        return self.random.uniform(0, 3 if self.befalls(0.1) else 0.05)

    def tick(self):
        if self.befalls(0.15):
            self.server.is_up = False
            self.after(self.random.uniform(0, 2), self.server.start)
        if self.alive and self.befalls(0.2):
            self.random.choice(self.alive).died_at = self.now
        if self.befalls(0.2) or not self.alive:
            self.add()
        self.server.look()
        self.after(0.5, self.tick)

    def run(self, until):
        while not until():
            self.now, _, action, arguments = heapq.heappop(self._events)
            assert self.now < 600, "it has stopped going on"
            action(*arguments)


def simulate(seed):
    world = World(seed)
    world.run(lambda: world.now > FAULTS_END_S)
    goal = max(island.steps for island in world.islands) + 2
    world.run(
        lambda: world.alive and all(island.steps >= goal and island.seat in island.members for island in world.alive)
    )
    longest = max((island.applied for island in world.islands), key=len)
    assert all(island.applied == longest[: len(island.applied)] for island in world.islands)
    outcomes = world.server.outcomes
    returns = (
        seat for before, now in itertools.pairwise(outcomes) for seat in now.members if seat not in before.members
    )
    return Counter(
        deaths=len(world.islands) - len(world.alive),
        handovers=sum(not outcome.blobs for outcome in outcomes),
        founders_back=sum(seat in world.founders for seat in returns),
    )


@pytest.mark.parametrize("seeds", [range(2000), pytest.param(range(2000, 30_000), marks=pytest.mark.long)])
def test_islands_apply_the_same_rounds_and_go_on_once_the_faults_end(seeds, monkeypatch):
    monkeypatch.setattr(protocol, "PIECE_BYTES", 16)
    seen = Counter()
    for seed in seeds:
        try:
            seen += simulate(seed)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert len(seen) == 3 and min(seen.values()) > len(seeds) / 20, seen


def test_a_strict_round_waits_for_every_member_and_names_one_that_is_gone():
    first, second, late = Seat(0, "a", 1), Seat(1, "b", 1), Seat(2, "c", 1)
    ledger = OpenRound(0, [first, second], "elastic")
    ledger.hand_in(Label(1, 1, ""), "setup", 1.0, 0.0)
    ledger.request_join(late)
    assert ledger.judge({0}, 1e9) is None and ledger.lacks({0}) == [first] and ledger.lacks({1}) == []
    ledger.hand_in(Label(0, 1, ""), "setup", 1.0, 0.0)
    outcome = ledger.judge((), 0.0)
    assert [label.island for label in outcome.blobs] == [0, 1] and outcome.members == [first, second]


def test_an_island_that_is_late_again_and_again_waits_ever_longer():
    quick, slow = Seat(0, "a", 1), Seat(1, "b", 1)
    ledger, now, returns = OpenRound(0, [quick, slow], "elastic"), 0.0, []
    while len(returns) < 4:
        ledger.hand_in(Label(0, 1, ""), "elastic", 10.0, now)
        ledger.request_join(slow)
        now += 10 if slow in ledger.members else 1
        ledger.advance(ledger.judge((), now), now)
        returns += [now] * (slow in ledger.members)
    assert [later - earlier for earlier, later in itertools.pairwise(returns)] == [20, 40, 80]


def test_nobody_takes_over_once_the_loop_has_ended():
    ledger = OpenRound(5, [Seat(0, "a", 1)], "elastic")
    ledger.request_join(Seat(1, "b", 1), "setup")
    assert ledger.judge({0}, 0.0) is None and ledger.kind == "setup"
