"""Jobs' metrics in the database: each record as it came, and the numbers again by column.

The columns let a curve be read without parsing the JSON of every step.
"""

import math
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, insert, select

from dtf.metrics.columns import BLOCK_RECORDS, Table, make_block
from dtf.pool.protocol.jobs import Record
from dtf.pool.server.tables import Column, Metric

# Built once, as storing metrics is most of what a server does.
_RECORDS = Metric.job_number == bindparam("job"), Metric.run == bindparam("of")
_COLUMNS = Column.job_number == bindparam("job"), Column.run == bindparam("of")
_ADD_RECORDS, _ADD_COLUMNS = insert(Metric), insert(Column)
_DROP_RECORDS = delete(Metric).where(*_RECORDS, Metric.step >= bindparam("first"))
_DROP_COLUMNS = delete(Column).where(*_COLUMNS, Column.last_step >= bindparam("first"))
_LAST_STEP = select(func.max(Metric.step)).where(*_RECORDS)
_SEALED = select(func.max(Column.last_step)).where(*_COLUMNS, Column.name == "step").scalar_subquery()
_UNSEALED = *_RECORDS, Metric.step > func.coalesce(_SEALED, -1)
_COUNT_REST = select(func.count()).where(*_UNSEALED)
_REST = select(Metric.step, Metric.values).where(*_UNSEALED).order_by(Metric.step)


def unseen(db: Connection, job: int, records: Sequence[Record]) -> list[Record]:
    """The records that are for later steps than the database has of their runs."""
    last = {run: db.scalar(_LAST_STEP, {"job": job, "of": run}) for run in {record.run for record in records}}
    return [record for record in records if (step := last[record.run]) is None or record.step > step]


def add(db: Connection, job: int, records: Sequence[Record]) -> None:
    """Store records, and each full block of them by column. A repeated step replaces itself and all later ones."""
    rows: list[Record] = []
    lowest: dict[str, int] = {}
    for record in reversed(records):  # Backwards, to leave out those that a restart has replaced already.
        if record.step < lowest.get(record.run, math.inf):
            lowest[record.run] = record.step
            rows.append(record)
    for run, step in lowest.items():
        if db.execute(_DROP_RECORDS, replaced := {"job": job, "of": run, "first": step}).rowcount:
            db.execute(_DROP_COLUMNS, replaced)
    db.execute(_ADD_RECORDS, [{"job_number": job, **vars(record)} for record in reversed(rows)])
    for run in lowest:
        if db.execute(_COUNT_REST, {"job": job, "of": run}).scalar_one() >= BLOCK_RECORDS:
            rest = _rest(db, job, run)
            for end in range(BLOCK_RECORDS, len(rest) + 1, BLOCK_RECORDS):
                place = {"job_number": job, "run": run, "last_step": rest[end - 1]["step"]}
                block = make_block(rest[end - BLOCK_RECORDS : end])
                db.execute(_ADD_COLUMNS, [{**place, "name": name, "data": data} for name, data in block.items()])


def table(db: Connection, job: int, run: str) -> Table:
    """A run's metrics by column. The table reads from `db` for as long as it is used."""
    ours = {"job": job, "of": run}
    ends_query = select(Column.last_step).where(*_COLUMNS, Column.name == "step").order_by(Column.last_step)
    ends = db.scalars(ends_query, ours).all()

    def stored(name: str, blocks: slice) -> list[bytes | None]:
        if not (wanted := ends[blocks]):
            return []
        query = select(Column.last_step, Column.data).where(*_COLUMNS, Column.name == name)
        found = dict(db.execute(query.where(Column.last_step >= wanted[0]), ours).tuples().all())
        return [found.get(end) for end in wanted]

    names = select(Column.name).where(*_COLUMNS).group_by(Column.name).order_by(func.min(Column.id))
    return Table(db.scalars(names, ours).all(), stored, _rest(db, job, run))


def _rest(db: Connection, job: int, run: str) -> list[dict[str, Any]]:
    return [{**values, "step": step} for step, values in db.execute(_REST, {"job": job, "of": run})]
