import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import psutil
import pytest

from dtf.rpc.connection import Connection, frame
from dtf.rpc.listener import Listener, WrongListener, connect_once


def served(listeners, action):
    """The result of `action`, and the first messages that each listener has had meanwhile."""
    heard = [[] for _ in listeners]
    with ThreadPoolExecutor() as pool:
        future, last_round = pool.submit(action), False
        while not last_round:
            last_round = future.done()
            for listener, hellos in zip(listeners, heard, strict=True):
                for hello, client in listener.arrivals(0.05):
                    hellos.append(hello)
                    client.close()
        return future.result(), heard


@pytest.mark.parametrize("word", [["wrong", 1], [1, 2], None, "a", ["a", "wrong"], ["\ud800", "é"], "a" * 2000])
def test_only_the_secret_admits_and_a_stranger_gets_nothing_to_guess_it_from(word):
    def intrude():
        with closing(Connection(socket.create_connection(("127.0.0.1", listener.port)))) as stranger:
            assert stranger.receive(30)[0][:2] == ["dtf 2", ""]
            stranger.send(word)
            with pytest.raises(ConnectionError):
                assert stranger.receive(30)[0] == "refused"
                stranger.receive(30)

    with closing(Listener(["127.0.0.1"])) as listener:
        assert served([listener], intrude)[1] == [[]]


def test_what_a_client_has_said_is_of_no_use_to_an_impostor():
    def impersonate():
        with ThreadPoolExecutor() as pool, socket.create_server(("127.0.0.1", 0)) as fake:
            visit = pool.submit(connect_once, replace(listener.endpoint, ports=[fake.getsockname()[1]]), "hello", 10)
            with closing(Connection(fake.accept()[0])) as client:
                client.send(["dtf 2", "", "a challenge"])
                answer = client.receive(30)[0]
                client.send(answer[1])
                with pytest.raises(ConnectionError):
                    client.receive(30)
            assert isinstance(visit.exception(), WrongListener)
        with closing(Connection(socket.create_connection(("127.0.0.1", listener.port)))) as line:
            line.receive(30)
            line.send(answer)
            assert line.receive(30)[0] == "refused"

    with closing(Listener(["127.0.0.1"])) as listener:
        assert served([listener], impersonate)[1] == [[]]


def test_what_follows_the_handshake_is_encrypted():
    with closing(Listener(["127.0.0.1"])) as listener, ThreadPoolExecutor() as pool:
        visit = pool.submit(connect_once, listener.endpoint, "hello", 10)
        while not (clients := listener.arrivals(1)):
            pass
        with closing(visit.result()) as client, closing(clients[0][1]) as host:
            client.send({"API_KEY": "private"})
            assert b"private" not in host.socket.recv(1000, socket.MSG_PEEK)
            assert host.receive(30)[0] == {"API_KEY": "private"}
            for end in (client, host):
                end.stop_encrypting(authenticate=True)
            client.send("a tensor")
            assert host.receive(30)[0] == "a tensor"
            client.socket.sendall(struct.pack("!Q", 52) + frame("forged") + bytes(32))
            with pytest.raises(ConnectionError, match="changed on its way"):
                host.receive(30)


def test_silent_callers_use_few_descriptors_and_keep_no_client_out():
    with closing(Listener(["127.0.0.1"])) as listener, ExitStack() as stack:
        before = psutil.Process().num_fds()
        for _ in range(350):
            stack.enter_context(socket.create_connection(("127.0.0.1", listener.port)))
            listener.arrivals(0)
        assert psutil.Process().num_fds() - before < 350 + 300
        assert served([listener], lambda: connect_once(listener.endpoint, "hello", 10).close())[1] == [["hello"]]


@pytest.mark.slow
def test_a_client_passes_over_other_listeners_and_programs_and_tells_them_nothing():
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        closing(Listener(["127.0.0.1"])) as other,
        closing(Listener(["127.0.0.1"], [mute.getsockname()[1], other.port, 0])) as listener,
    ):
        endpoint = replace(listener.endpoint, ports=[mute.getsockname()[1], other.port, listener.port])
        assert served([other, listener], lambda: connect_once(endpoint, "hello", 1).close())[1] == [[], ["hello"]]
        with mute.accept()[0] as visit:
            assert visit.recv(100) == b""
        with pytest.raises(WrongListener):
            served([other], lambda: connect_once(replace(endpoint, ports=[other.port]), "hello", 5))
