"""`dtf server --with-workers`: a room and its workers on this machine."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import select

from dtf.cluster.devices import wants_no_gpu, whole_gpus
from dtf.pool.home import write_secret
from dtf.pool.protocol.base import Role
from dtf.pool.server import accounts
from dtf.pool.server.core import Core
from dtf.pool.server.tables import Room, Token

_ROOM = accounts.LOCAL
_LEAVING_S = 60


@contextmanager
def local_workers(core: Core, url: str, *, count: int, isolation: str) -> Iterator[None]:
    """They share out the GPUs if there is one for each, and else lend the CPU. They leave when the server does."""
    home = core.settings.home
    gpus = [] if wants_no_gpu(os.environ) else whole_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    lender, submitter = _tokens(core)
    # In a file, as what a server prints often ends up in a log.
    write_secret(home / "local.env", f"export DTF_SERVER={url}\nexport DTF_TOKEN={submitter}\n".encode())
    workers = []
    try:
        for number in range(count):
            devices = ",".join(gpus[number::count]) if len(gpus) >= count else "cpu"
            command = [sys.executable, "-m", "dtf", "worker", "--server", url, "--name", f"local-{number}"]
            command += ["--data", str(home / f"worker-{number}"), "--devices", devices, "--isolation", isolation]
            command += ["--listen", "127.0.0.1", "--until-stdin-closes"]
            env = {**os.environ, "DTF_TOKEN": lender}
            workers.append(subprocess.Popen(command, env=env, stdin=subprocess.PIPE, start_new_session=True))
        print(
            "\nIn another terminal, and an empty folder, try:\n\n"
            f"  source {shlex.quote(str(home / 'local.env'))}\n"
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


def _tokens(core: Core) -> list[str]:
    """A lender's and a submitter's: new secrets at each start, for the same two tokens."""
    with core.transaction() as db:
        room = db.scalar(select(Room).where(Room.name == _ROOM)) or core.add_room(db, _ROOM)
        ours = select(Token).where(Token.room_id == room.id, Token.name == _ROOM, Token.revoked_at.is_(None))
        rows = {row.role: row for row in db.scalars(ours)}
        roles: list[Role] = ["lender", "submitter"]
        return [
            (
                accounts.rotate(core, rows[it]) if it in rows else accounts.issue(core, db, it, room.id, _ROOM, None)
            ).token
            for it in roles
        ]
