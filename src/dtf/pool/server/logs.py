"""Jobs' logs in the database. Lines are stored with the marks of their ranks, and read without."""

import re
import time

from sqlalchemy import Connection, insert, select

from dtf.dashboard.protocol import TAIL_BYTES, LogPage
from dtf.pool.server.tables import Log
from dtf.rpc.channel import RANK_MARK

_PAGE_BYTES = 1 << 20
_MARK = re.compile(rf"(?m)^{RANK_MARK}([0-9]{{1,6}}) ")
_ADD = insert(Log)


def add(db: Connection, job: int, text: str) -> None:
    """Append a worker's lines to a job's log, and index them by the ranks that wrote them."""
    db.execute(_ADD, {"job_number": job, "text": text, "ranks": f" {' '.join(sorted(set(_MARK.findall(text))))} "})


def note(db: Connection, job: int, text: str) -> None:
    """Append a line of the server's own to a job's log."""
    now = time.strftime("%a %H:%M", time.gmtime())
    db.execute(_ADD, {"job_number": job, "text": f"dtf pool: {text} ({now} UTC)\n"})


def read(db: Connection, job: int, after: int, source: str, *, tail: bool) -> LogPage:
    """A page of the log after the cursor `after`, of one rank if `source` names it. With `tail`, only the log's end."""
    rank, texts, size = source.removeprefix("rank-"), list[str](), 0
    lines_of_rank = rf"(?m)^{RANK_MARK}{rank} (.*\n?)"
    query = select(Log.id, Log.text).where(Log.job_number == job, Log.id > after)
    query = query.where(Log.ranks.contains(f" {rank} ")) if source else query
    with db.execute(query.order_by(Log.id.desc() if tail else Log.id)) as rows:
        for cursor, text in rows:
            texts.append("".join(re.findall(lines_of_rank, text)) if source else _MARK.sub("", text))
            after, size = max(after, cursor), size + len(text)
            if size >= (TAIL_BYTES if tail else _PAGE_BYTES):
                break
    sources = []
    if tail:
        marks = db.scalars(select(Log.ranks).where(Log.job_number == job).distinct())
        numbers = {int(word) for row in marks for word in row.split()}
        sources = ["", *(f"rank-{number}" for number in sorted(numbers))]
    text, more = "".join(reversed(texts) if tail else texts), size >= _PAGE_BYTES and not tail
    return LogPage(text=text, cursor=after, more=more, ended=False, source=source, sources=sources)
