"""The control plane as a tree, on real processes."""

import os
import random
import time
from collections import Counter
from functools import partial
from unittest import mock

import psutil
import pytest

from dtf.errors import DtfError, UsageError
from dtf.rpc import control, relays, tree
from tests.lab.control_traffic import busiest, on_control_plane

#: Of `deep`: 0 has the children 1, 2, 3 and 6; 3 has 4 and 5; 6 has 7, 8 and 9; and 9 has 10 and 11.
PARENTS = {1: 0, 2: 0, 3: 0, 4: 3, 5: 3, 6: 0, 7: 6, 8: 6, 9: 6, 10: 9, 11: 9}


def deep(fn):
    return on_control_plane(12, fn, fan_out=2, per_machine=3, timeout_s=30)


@pytest.mark.parametrize("seed", range(20))
def test_the_tree_is_shallow_and_follows_the_machines(seed):
    draw = random.Random(seed)
    size, fan_out, hosts = draw.randrange(2, 3000), draw.randrange(2, 10), draw.randrange(1, 400)
    machines = [str(draw.randrange(hosts)) for _ in range(size)]
    parents = tree.parents_of(machines, fan_out)
    assert sorted(parents) == list(range(1, size))
    crosses = {child: machines[child] != machines[parent] for child, parent in parents.items()}
    assert max(Counter((parent, crosses[child]) for child, parent in parents.items()).values()) <= fan_out
    assert sum(crosses.values()) == len(set(machines)) - 1
    depths = [0]
    for rank in range(1, size):
        depths.append(depths[parents[rank]] + 1)
    assert fan_out ** (max(depths) - 2) <= len(set(machines)) * max(Counter(machines).values())


@pytest.mark.parametrize("seed", range(5))
def test_ranges_are_sets(seed):
    draw = random.Random(seed)
    sets = [set(draw.sample(range(40), 10)) for _ in range(3)]
    joined = tree.union(tree.union(map(tree.only, ranks)) for ranks in sets)
    assert tree.members(joined) == sorted(set().union(*sets))
    assert len(joined) == sum(rank - 1 not in tree.members(joined) for rank in tree.members(joined))


def test_values_bytes_posts_and_errors_cross_a_deep_tree():
    def value_of(rank):
        return [[1], [1.0], [True], {"a": []}][rank % 4]

    def change_one(sent):
        sent[7]["a"].append(0)
        return repr(sent[11])

    def refuse(_):
        raise UsageError("No.")

    def job(job):
        assert repr(job.gather_and_broadcast("values", value_of(job.rank))) == repr(list(map(value_of, range(12))))
        assert job.gather_and_broadcast("copies", value_of(job.rank), change_one) == "{'a': []}"
        blobs = [bytes([rank % 5]) * (rank % 5) * 40_000 for rank in range(12)]
        answer = job.gather_and_broadcast_bytes("bytes", 0, blobs[job.rank], lambda _, sent: (0, b"|".join(sent)))
        assert answer[1] == b"|".join(blobs)
        with pytest.raises(UsageError, match="No"):
            job.gather_and_broadcast("a refusal", None, refuse)
        job.open_topic("sums", lambda values: [sum(values)])
        job.post("sums", job.rank, hold=True)
        job.post("plain", job.rank, hold=job.rank % 2 == 0)
        assert job.reduce_and_broadcast("a sum", job.rank, sum, str) == "66"
        if job.rank == 0:
            assert sorted(job.collect("plain")) == list(range(12))
            sums = job.collect("sums")
            assert sum(sums) == 66 and len(sums) < 12
        time.sleep(0.2 if job.rank == 11 else 0)
        job.post("last", job.rank)
        job.close_topic("last", 20)
        assert sorted(job.collect("last")) == (list(range(12)) if job.rank == 0 else [])
        return sorted(job._peers)

    for rank, peers in enumerate(deep(job)):
        children = [child for child, parent in PARENTS.items() if parent == rank]
        assert peers == ([PARENTS[rank]] if rank else []) + children


def test_closing_a_topic_waits_for_no_rank_that_has_ended_or_is_in_an_exchange():
    def job(job):
        if job.rank == 1:
            os._exit(0)
        elif job.rank == 2:
            job.gather_and_broadcast("a barrier")
        with mock.patch.object(time, "monotonic", lambda: 0.0):  # The time is never up.
            job.close_topic("last", 1)
        return "closed"

    assert on_control_plane(3, job, timeout_s=20)[0] == "closed"


def test_a_small_job_has_no_relay():
    assert on_control_plane(9, lambda job: sorted(job._peers), per_machine=2) == [list(range(1, 9))] + [[0]] * 8


def fall_out_of_step(job):
    try:
        if job.rank in (6, 11):
            job.gather_and_broadcast("barrier")
        else:
            job.reduce_and_broadcast("a sum", 1, sum, int)
    except DtfError as error:
        return str(error), job.reduce_and_broadcast("a sum", 1, sum, int)


def die_between(culprit, job):
    job.gather_and_broadcast("first")
    if job.rank == culprit:
        os._exit(1)
    job.gather_and_broadcast("second")


def test_ranks_out_of_step_are_named_with_their_lines_and_the_job_goes_on():
    line = fall_out_of_step.__code__.co_firstlineno
    for error, total in deep(fall_out_of_step):
        assert f"ranks 6, 11 are in barrier at {__file__}:{line + 3}" in error
        assert f"ranks 0, 1, 2, 3, 4, 5, 7, 8 and 2 more are in a sum at {__file__}:{line + 5}" in error
        assert total == 12


@pytest.mark.parametrize("culprit", [0, 9, 11])
def test_every_rank_names_the_one_that_died(culprit):
    errors = deep(partial(die_between, culprit))
    assert errors.pop(culprit) is None
    for error in errors:
        assert f"lost contact with rank {culprit}, " in error
        assert f"(rank {culprit} was last in first at {__file__}:{die_between.__code__.co_firstlineno + 1})" in error


@pytest.mark.slow
@pytest.mark.parametrize("culprit", [pytest.param(9, marks=pytest.mark.long), 11])
def test_the_late_rank_is_named_and_not_its_relays(culprit, tmp_path):
    def job(job):
        job.gather_and_broadcast("first")
        job.timeout_s = 2 if job.rank == 0 else 4  # So rank 0 must have heard who holds its child up.
        while job.rank == culprit and not (tmp_path / "ended").exists():
            time.sleep(0.05)
        try:
            job.gather_and_broadcast("second")
        finally:
            (tmp_path / "ended").touch()

    for rank, error in enumerate(deep(job)):
        assert f"s for rank {culprit} in second at " in error, rank
        assert f"(rank {culprit} was last in first at " in error, rank


def test_a_rank_that_has_come_is_no_longer_blamed(tmp_path):
    def job(job):
        control._NOTICE_EVERY_S = 0.05
        if job.rank == 1:  # Until rank 0 has told rank 2.
            while not (tmp_path / "told").exists():
                time.sleep(0.01)
        elif job.rank == 2:
            while not job._held_up_by:
                job._look([0])
                time.sleep(0.01)
            assert job._held_up_by[0][0] == 1
            (tmp_path / "told").touch()
        job.gather_and_broadcast("first")
        return job._held_up_by

    assert on_control_plane(3, job)[2] == {0: None}


def test_relays_listen_on_loopback_with_a_secret_and_only_at_the_start():
    def job(job):
        sockets = psutil.Process().net_connections()
        # Rank 0's listener was made before the ranks were forked.
        assert sum(found.status == "LISTEN" for found in sockets) == (0 if job.rank == 0 else 1)
        assert {found.laddr.ip for found in sockets} == {"127.0.0.1"}
        return {rank: peer.secret for rank, peer in job._peers.items()}

    secrets = deep(job)
    assert secrets[9][6] == secrets[6][9] not in (None, secrets[6][0])


@pytest.mark.parametrize(
    ("settings", "parents"), [([1, "", 2, "many"], [0, 0, 1, 2]), (["", 1, 1, 2], [0, 0, 0, 0])], ids=["chain", "star"]
)
def test_only_the_fan_out_of_rank_0_counts(settings, parents):
    def job(job):
        return job.gather_and_broadcast("parents", job._parent)

    assert on_control_plane(4, job, fan_out=settings, timeout_s=30) == [parents] * 4


def test_a_relay_that_cannot_be_reached_is_named_on_every_rank():
    def job(job):
        connect = relays.connect_with_retries

        def refuse_rank_4(endpoint, rank, timeout_s):
            if rank == 4:
                raise ConnectionRefusedError("refused")
            return connect(endpoint, rank, timeout_s)

        relays.connect_with_retries, control._CONNECT_S = refuse_rank_4, 1
        job.form_tree(2, close_unused=True)

    for error in on_control_plane(6, job, per_machine=3):
        assert "Rank 4 cannot reach rank 3 at 127.0.0.1:" in error and relays.FAN_OUT in error


def test_rank_0_outlasts_ranks_that_are_below_a_relay(tmp_path):
    def job(job):
        job.form_tree(1, close_unused=False)
        if job.rank == 3:
            time.sleep(0.3)
            (tmp_path / "last").touch()
        job.wait_for_ranks_to_exit(20, only_leavers=False)
        return (tmp_path / "last").exists()

    assert on_control_plane(4, job)[0] is True


@pytest.mark.slow
def test_the_busiest_process_of_a_step_has_no_more_to_do_in_a_larger_job():
    (messages, size), (more_messages, more_size) = (busiest(ranks, fan_out=2, per_machine=3) for ranks in (21, 63))
    assert messages == more_messages == 20  # Two exchanges with four children and a parent.
    assert more_size < 1.3 * size
