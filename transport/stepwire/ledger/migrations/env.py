"""Run by Alembic, on the connection on which `Database` holds the migration lock."""

from alembic import context

from stepwire.ledger.schema import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
