import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from dtf.link.door import Door, WrongDoor, knock
from dtf.link.wire import Connection


def served(doors, action):
    """The result of `action`, and the first messages that each door has had meanwhile."""
    heard = [[] for _ in doors]
    with ThreadPoolExecutor() as pool:
        future, last_round = pool.submit(action), False
        while not last_round:
            last_round = future.done()
            for door, hellos in zip(doors, heard, strict=True):
                for hello, guest in door.arrivals(0.05):
                    hellos.append(hello)
                    guest.close()
        return future.result(), heard


@pytest.mark.parametrize(
    "words", [[["wrong", 1]], [[1, 2]], [None], ["a", "b"], ["a", ["wrong", 1]], ["\ud800", ["é", 1]]]
)
def test_only_the_secret_admits(words):
    def intrude():
        with closing(Connection(socket.create_connection(("127.0.0.1", door.port)))) as stranger:
            for word in words:
                assert door.invitation.secret not in str(stranger.receive(30)[0])
                stranger.send(word)
            with pytest.raises(ConnectionError):
                stranger.receive(30)

    with closing(Door(["127.0.0.1"])) as door:
        assert served([door], intrude)[1] == [[]]


def test_what_a_door_has_said_is_of_no_use_to_an_impostor():
    def impersonate():
        with closing(Connection(socket.create_connection(("127.0.0.1", door.port)))) as line:
            name = line.receive(30)[0]
            line.send("a challenge")
            answer = line.receive(30)[0]
            line.send([answer[0], "the door's own proof"])
        with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as fake:
            visit = pool.submit(knock, replace(door.invitation, ports=[fake.getsockname()[1]]), "hello", 10)
            with closing(Connection(fake.accept()[0])) as guest:
                guest.send(name)
                assert door.invitation.secret not in guest.receive(30)[0]
                guest.send(answer)
                with pytest.raises(ConnectionError):
                    guest.receive(30)
            assert isinstance(visit.exception(), WrongDoor)

    with closing(Door(["127.0.0.1"])) as door:
        assert served([door], impersonate)[1] == [[]]


@pytest.mark.slow
def test_a_guest_passes_over_other_doors_and_programs_and_tells_them_nothing():
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        closing(Door(["127.0.0.1"])) as other,
        closing(Door(["127.0.0.1"], [mute.getsockname()[1], other.port, 0])) as door,
    ):
        invitation = replace(door.invitation, ports=[mute.getsockname()[1], other.port, door.port])
        assert served([other, door], lambda: knock(invitation, "hello", 1).close())[1] == [[], ["hello"]]
        with mute.accept()[0] as visit:
            assert visit.recv(100) == b""
        with pytest.raises(WrongDoor):
            served([other], lambda: knock(replace(invitation, ports=[other.port]), "hello", 5))
