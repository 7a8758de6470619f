import random
import socket

import pytest

from dtf.link.wire import Connection, frame


def test_messages_survive_any_cutting_of_the_stream():
    for seed in range(50):
        draw = random.Random(seed)
        sent = [({"n": n, "text": "é" * draw.randrange(50)}, draw.randbytes(draw.randrange(50))) for n in range(5)]
        stream, received = b"".join(frame(*message) for message in sent), []
        near, far = socket.socketpair()
        with near, far:
            connection = Connection(far)
            while stream:
                length = draw.randint(1, 60)
                near.sendall(stream[:length])
                stream = stream[length:]
                with pytest.raises(TimeoutError):
                    while True:
                        received.append(connection.receive(0))
        assert received == sent


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", frame("x")[:-1] + b"\xff", frame("cut short")[:-2]])
def test_anything_else_is_a_connection_error(junk):
    near, far = socket.socketpair()
    with far:
        with near:
            near.sendall(junk)
        with pytest.raises(ConnectionError):
            Connection(far).receive(1)
