"""`dtf server --with-workers`: a room and its workers on this machine."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import select

from dtf.cluster.devices import wants_no_gpu, whole_gpus
from dtf.dashboard.protocol import Role
from dtf.pool.data_dir import write_secret
from dtf.pool.server import accounts
from dtf.pool.server.state import ServerState
from dtf.pool.server.tables import Room, Token

_ROOM = accounts.LOCAL
_LEAVING_S = 60


@contextmanager
def local_workers(server: ServerState, url: str, *, count: int, isolation: str) -> Iterator[None]:
    """Run `count` workers until the block ends. They share the GPUs if each gets one, and else lend the CPU."""
    data_dir = server.settings.data_dir
    gpus = [] if wants_no_gpu(os.environ) else whole_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    lender, submitter = _new_token(server, "lender"), _new_token(server, "submitter")
    # In a file, as what a server prints often ends up in a log.
    write_secret(data_dir / "local.env", f"export DTF_SERVER={url}\nexport DTF_TOKEN={submitter}\n".encode())
    workers = []
    try:
        for number in range(count):
            devices = ",".join(gpus[number::count]) if len(gpus) >= count else "cpu"
            command = [sys.executable, "-m", "dtf", "worker", "--server", url, "--name", f"local-{number}"]
            command += ["--data", str(data_dir / f"worker-{number}"), "--devices", devices, "--isolation", isolation]
            command += ["--listen", "127.0.0.1", "--until-stdin-closes"]
            env = {**os.environ, "DTF_TOKEN": lender}
            workers.append(subprocess.Popen(command, env=env, stdin=subprocess.PIPE, start_new_session=True))
        print(
            "\nIn another terminal, and an empty folder, try:\n\n"
            f"  source {shlex.quote(str(data_dir / 'local.env'))}\n"
            "  dtf workers\n"
            f"  dtf submit -n {count} --follow -- python -m dtf.examples.gpt --steps 100\n"
            "  dtf jobs\n\n"
            f"To watch it, open {url} and sign in with the token in that file, which is new at each start.\n",
            flush=True,
        )
        yield
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(_LEAVING_S)
            worker.kill()


def _new_token(server: ServerState, role: Role) -> str:
    """The local room's token for `role`. The same token gets a new secret at each start."""
    with server.transaction() as db:
        room = db.scalar(select(Room).where(Room.name == _ROOM)) or server.add_room(db, _ROOM)
        if rows := db.scalars(select(Token).filter_by(room_id=room.id, name=_ROOM, role=role, revoked_at=None)).all():
            rows[-1].expires_at = None
            return accounts.rotate(server, rows[-1]).token
        return accounts.issue(server, db, role, room.id, _ROOM, None).token
