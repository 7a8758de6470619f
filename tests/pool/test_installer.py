"""What a job reaches while pip installs its requirements. Every server here is the test's own."""

import io
import json
import socket
import sys
import tarfile
import threading
import zipfile
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network
from pathlib import Path

import pytest

from dtf.pool.worker.proxy import InstallProxy, is_public
from tests.lab.commands import script
from tests.lab.hosts import hosts, require
from tests.lab.pool import server
from tests.pool.test_jobs import podman_host


def test_which_addresses_are_public():
    local_ipv4 = ["127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.31.0.1", "192.168.1.1", "169.254.169.254"]
    local_ipv4 += ["100.64.0.1", "168.63.129.16", "224.0.0.1", "255.255.255.255", "130.1.2.3"]
    local = [prefix + address for address in local_ipv4 for prefix in ("", "::ffff:", "64:ff9b::", "::")]
    local += ["::1", "::", "fe80::1%eth0", "fd00::1", "fec0::1", "ff02::1", "2002:7f00:1::", "2001::1", "2a00:1:2:3::9"]
    public = ["151.101.0.223", "::ffff:151.101.0.223", "64:ff9b::151.101.0.223", "172.32.0.1", "2a04:4e42::223"]
    own_networks = [ip_network("130.1.2.0/24"), ip_network("2a00:1:2:3::/64")]
    assert [address for address in local + public if is_public(address, own_networks)] == public


@contextmanager
def web_server():
    """On loopback. Yields its address, and the requests that it has had."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append((f"{self.command} {self.path}", self.headers["Proxy-Authorization"], body))
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")

        do_GET = do_POST = do_CONNECT = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        threading.Thread(target=made.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{made.server_port}", requests
        finally:
            made.shutdown()


def exchange(*messages):
    """The proxy's last answer."""
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(30)
        client.connect("proxy")
        for message in messages:
            try:
                client.sendall(message.encode())
                answer = client.recv(4096).decode()
            except ConnectionError:  # The proxy has hung up already.
                answer = ""
    return answer


def test_the_proxy_reaches_the_index_and_no_other_local_port():
    notes, body = [], "x" * 100_000
    with web_server() as (index, served), web_server() as (private, leaked):
        proxy = InstallProxy({"extra-index-url": f"file:///wheels http://me:key@{index}/simple"}, notes.append)
        with proxy.listening(Path("proxy")):
            assert exchange(f"POST http://{index}/a?b HTTP/1.1\r\nContent-Length: 100000\r\n\r\n{body}").endswith("hi")
            assert exchange(f"CONNECT {index} HTTP/1.0\r\n\r\n", "GET /c HTTP/1.1\r\n\r\n").endswith("hi")
            for host in ("127.0.0.1", "localhost", "127.1", "0x7f000001", "[::ffff:127.0.0.1]"):
                target = private.replace("127.0.0.1", host)
                for request in (f"CONNECT {target}", f"GET http://{target}/", f"GET http://{index}@{target}/"):
                    assert " 403 " in exchange(f"{request} HTTP/1.1\r\nHost: {index}\r\n\r\n")
            assert exchange("not HTTP\r\n\r\n") == ""
    assert served == [("POST /a?b", None, body.encode()), ("GET /c", None, b"")] and not leaked
    assert len(notes) == 5 and f"{private} is neither public nor" in notes[0]


@pytest.mark.parametrize("names", [["proxy"], ["http_proxy", "https_proxy"]])
def test_the_lenders_proxy_gets_only_what_is_allowed(names):
    with web_server() as (upstream, served), web_server() as (private, leaked):
        settings = {"index-url": "http://localhost:1/simple", **dict.fromkeys(names, f"http://me:a%40b@{upstream}")}
        with InstallProxy(settings, lambda _: None).listening(Path("proxy")):
            assert exchange("CONNECT localhost:1 HTTP/1.1\r\n\r\n").endswith("hi")
            assert " 403 " in exchange(forbidden := f"GET http://{private}/ HTTP/1.1\r\n\r\n")
            assert " 403 " in exchange(f"CONNECT {upstream} HTTP/1.1\r\n\r\n")
            assert exchange("GET http://localhost:1/a HTTP/1.1\r\n\r\n", forbidden) == ""
    login = "Basic bWU6YUBi"
    assert served == [("CONNECT localhost:1", login, b""), ("GET http://localhost:1/a", login, b"")] and not leaked


SERVE = """
import functools, http.server, sys

class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith("/to/"):
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", self.path.removeprefix("/to/"))
        self.end_headers()

handler = functools.partial(Handler, directory=sys.argv[2])
http.server.ThreadingHTTPServer(("", int(sys.argv[1])), handler).serve_forever()
"""

BACKEND = """
import json, shutil, urllib.request, zipfile

def build_wheel(folder, *args, **options):
    reached = []
    for route, proxies in {"proxy": None, "direct": {}}.items():
        for url in json.load(open("urls.json")):
            try:
                urllib.request.build_opener(urllib.request.ProxyHandler(proxies)).open(url, timeout=10)
                reached.append([route, url])
            except OSError:
                pass
    with zipfile.ZipFile(shutil.copy("probe-1-py3-none-any.whl", folder), "a") as wheel:
        wheel.writestr("probe.py", f"print('reached', {json.dumps(reached)!r})")
    return "probe-1-py3-none-any.whl"
"""


def write_source_package(path, urls):
    """One whose build script tries each URL, and whose module prints those that it reached."""
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr("probe-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: probe\nVersion: 1\n")
        archive.writestr("probe-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        archive.writestr("probe-1.dist-info/RECORD", "")
    files = {
        "pyproject.toml": b'[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
        "backend.py": BACKEND.encode(),
        "urls.json": json.dumps(urls).encode(),
        "probe-1-py3-none-any.whl": wheel.getvalue(),
    }
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w:gz") as archive:
        for name, data in files.items():
            (entry := tarfile.TarInfo(f"probe-1/{name}")).size = len(data)
            archive.addfile(entry, io.BytesIO(data))


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["bubblewrap", "podman"])
def test_a_build_script_reaches_the_internet_and_the_index_but_not_the_lenders_network(isolation, tmp_path):
    """The two hosts have no route out. The second stands for a neighbour and, by another address, the internet."""
    require("bwrap")
    with ExitStack() as stack:
        lender, other = stack.enter_context(hosts("lender", "other"))
        other.sh("ip address add 11.1.1.1/32 dev wire0; ip address add 11.2.2.2/24 dev wire0")
        lender.sh(f"ip route add 11.1.1.1 via {other.address}; ip address add 11.2.2.1/24 dev wire0")
        with lender.etc_hosts.open("a") as file:
            file.write(f"11.1.1.1 public.example\n{other.address} private.example\n")
        index, public = "http://127.0.0.1:8001/", "http://public.example:8002/"
        local = [f"http://{host}:8002/" for host in ("127.0.0.1", other.address, "private.example", "11.2.2.2")]
        write_source_package(tmp_path / "www/probe/probe-1.tar.gz", [index, public, *local, f"{public}to/{local[1]}"])
        for host, port in ((lender, 8001), (lender, 8002), (other, 8002)):
            host.serve(
                sys.executable, Path(script(SERVE, "serve.py")).absolute(), str(port), tmp_path / "www", port=port
            )
        room = stack.enter_context(server(host=lender)).room()
        flags = ["--isolation", isolation, "--env", f"PIP_INDEX_URL={index}", "--env", "no_proxy=127.0.0.1"]
        env = podman_host(lender) if isolation == "podman" else None
        stack.enter_context(room.worker("w", *flags, host=lender, env=env))
        Path("project").mkdir()
        Path("project/requirements.txt").write_text("probe\n")
        done = lender.dtf("submit", *room.flags, "-f", "--", "python", "-c", "import probe", cwd="project")
    assert f"reached {json.dumps([['proxy', index], ['proxy', public]])}\n" in done.stdout, done.stdout + done.stderr
    assert "private.example:8002 is neither public nor this worker's package index" in done.stdout
