"""Jobs' logs in the database. Lines are stored with the marks of their ranks, and read without."""

import re
import time

from sqlalchemy import Connection, insert, select
from sqlalchemy.orm import Session

from dtf.link.channel import RANK_MARK
from dtf.pool.protocol.base import TAIL_BYTES
from dtf.pool.protocol.jobs import LogPage
from dtf.pool.server.tables import Log

_PAGE_BYTES = 1 << 20
_MARK = re.compile(rf"(?m)^{RANK_MARK}([0-9]{{1,6}}) ")
_ADD = insert(Log)


def add(db: Connection, job: int, text: str) -> None:
    db.execute(_ADD, {"job_number": job, "text": text, "ranks": f" {' '.join(sorted(set(_MARK.findall(text))))} "})


def note(db: Session, job: int, text: str) -> None:
    """A line of the server's own."""
    db.add(Log(job_number=job, text=f"dtf pool: {text} ({time.strftime('%a %H:%M', time.gmtime())} UTC)\n"))


def read(db: Connection, job: int, after: int, source: str, *, tail: bool) -> LogPage:
    rank, texts, size = source.removeprefix("rank-"), list[str](), 0
    query = select(Log.id, Log.text).where(Log.job_number == job, Log.id > after)
    query = query.where(Log.ranks.contains(f" {rank} ")) if source else query
    with db.execute(query.order_by(Log.id.desc() if tail else Log.id)) as rows:
        for cursor, text in rows:
            texts.append(
                "".join(re.findall(rf"(?m)^{RANK_MARK}{rank} (.*\n?)", text)) if source else _MARK.sub("", text)
            )
            after, size = max(after, cursor), size + len(text)
            if size >= (TAIL_BYTES if tail else _PAGE_BYTES):
                break
    known = db.scalars(select(Log.ranks).where(Log.job_number == job).distinct()) if tail else ()
    return LogPage(
        text="".join(reversed(texts) if tail else texts),
        cursor=after,
        more=size >= _PAGE_BYTES and not tail,
        ended=False,
        source=source,
        sources=["", *(f"rank-{it}" for it in sorted({int(it) for row in known for it in row.split()}))] * tail,
    )
