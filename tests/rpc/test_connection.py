import random
import socket

import pytest

from dtf.rpc.connection import Connection, frame


def encrypted(messages):
    """What a connection sends for each."""
    near, far = socket.socketpair()
    with near, far:
        connection, records = Connection(near), []
        connection.encrypt(b"forth", b"back")
        for message in messages:
            connection.send(*message)
            records.append(far.recv(1 << 16))
        return records


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_messages_survive_any_cutting_of_the_stream(is_encrypted):
    for seed in range(50):
        draw = random.Random(seed)
        sent = [({"n": n, "text": "é" * draw.randrange(50)}, draw.randbytes(draw.randrange(50))) for n in range(5)]
        stream, received = b"".join(encrypted(sent) if is_encrypted else (frame(*message) for message in sent)), []
        near, far = socket.socketpair()
        with near, far:
            connection = Connection(far)
            if is_encrypted:
                connection.encrypt(b"back", b"forth")
            while stream:
                length = draw.randint(1, 60)
                near.sendall(stream[:length])
                stream = stream[length:]
                with pytest.raises(TimeoutError):
                    while True:
                        received.append(connection.receive(0))
        assert received == sent


def test_a_record_that_is_changed_replayed_or_reordered_is_refused():
    first, second = encrypted([["same"], ["same"]])
    assert first[8:-32] != second[8:-32]
    changed = [first[:at] + bytes([first[at] ^ 1]) + first[at + 1 :] for at in range(len(first))]
    for stream in [*changed, first + first, second + first]:
        near, far = socket.socketpair()
        with near, far:
            connection = Connection(far)
            connection.encrypt(b"back", b"forth")
            near.sendall(stream)
            if stream == first + first:
                assert connection.receive(0)[0] == "same"
            with pytest.raises((ConnectionError, TimeoutError)):
                connection.receive(0)


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", frame("x")[:-1] + b"\xff", frame("cut short")[:-2]])
def test_anything_else_is_a_connection_error(junk):
    near, far = socket.socketpair()
    with far:
        with near:
            near.sendall(junk)
        with pytest.raises(ConnectionError):
            Connection(far).receive(1)
