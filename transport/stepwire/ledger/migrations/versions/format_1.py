"""The first tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, LargeBinary, Text

revision = "1"
down_revision = None

_Ordered = Text().with_variant(Text(collation="C"), "postgresql")


def _key(*names: str) -> list[Column[str]]:
    return [Column(name, _Ordered, primary_key=True) for name in names]


def upgrade() -> None:
    op.create_table(
        "stepwire_sessions",
        *_key("session"),
        Column("complete_through", _Ordered, nullable=False),
    )
    op.create_table(
        "stepwire_segments",
        *_key("session", "serial"),
        Column("opens_turn", Boolean, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_table(
        "stepwire_files", *_key("session", "id"), Column("body", LargeBinary, nullable=False)
    )
    op.create_table(
        "stepwire_records",
        *_key("session", "kind", "key"),
        Column("owner", _Ordered),
        Column("created_at", BigInteger, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_index(
        "stepwire_records_by_owner", "stepwire_records", ["kind", "owner", "created_at"]
    )
