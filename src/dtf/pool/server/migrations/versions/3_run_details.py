"""A job's settings, its restarts, and its time at work."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "3", "2"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("settings", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("jobs", sa.Column("restarts", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("jobs", sa.Column("active_s", sa.Double(), nullable=False, server_default="0"))
    first_tasks = "SELECT sum(ended - started) FROM tasks WHERE job_number = jobs.number AND node = 0 AND NOT is_open"
    op.execute(f"UPDATE jobs SET active_s = coalesce(({first_tasks}), 0)")
