"""A job's settings, restarts, time at work and cancellation; one name for each person; a room's workers and name."""

import unicodedata

import sqlalchemy as sa
from alembic import op

revision, down_revision = "2", "1"


def upgrade() -> None:
    op.add_column("rooms", sa.Column("workers", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("jobs", sa.Column("cancelled_by", sa.String(), nullable=True))
    op.add_column("jobs", sa.Column("cancel_reason", sa.String(), nullable=True))
    op.add_column("jobs", sa.Column("login", sa.String(), nullable=False, server_default=""))
    personal = "SELECT name FROM tokens WHERE id = jobs.token_id AND name NOT IN ('lenders', 'submitters', 'local')"
    op.execute(f"UPDATE jobs SET login = user, user = coalesce(({personal}), user)")
    op.add_column("jobs", sa.Column("settings", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("jobs", sa.Column("restarts", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("jobs", sa.Column("active_s", sa.Double(), nullable=False, server_default="0"))
    first_tasks = "SELECT sum(ended - started) FROM tasks WHERE job_number = jobs.number AND node = 0 AND NOT is_open"
    op.execute(f"UPDATE jobs SET active_s = coalesce(({first_tasks}), 0)")
    _trim_room_names()


def _trim_room_names() -> None:
    db = op.get_bind()
    rooms = db.execute(sa.text("SELECT id, name FROM rooms ORDER BY id")).all()
    taken = {name for _, name in rooms}
    for room_id, name in rooms:
        trimmed = " ".join(unicodedata.normalize("NFC", name).split())
        if all(unicodedata.category(letter)[0] in "CZ" for letter in trimmed):
            trimmed = "room"
        if trimmed == name:
            continue
        stem, number = trimmed[:90].rstrip(), 1
        while trimmed in taken:
            number += 1
            trimmed = f"{stem} {number}"
        taken.add(trimmed)
        db.execute(sa.text("UPDATE rooms SET name = :name WHERE id = :id"), {"name": trimmed, "id": room_id})
