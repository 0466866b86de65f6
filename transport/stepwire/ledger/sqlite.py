"""What an SQLite ledger needs in order to be shared by processes, and to keep nothing deleted."""

import sqlite3
import time
from contextlib import closing

import sqlalchemy as sql
from sqlalchemy import Column, Connection, LargeBinary, MetaData, Table

from stepwire.ledger.schema import files, records, segments

BUSY_SECONDS = 15
PADDING = "padding"
_LOG_SECONDS = 10


def prepare(connection: sqlite3.Connection, _: object) -> None:
    """Set up a new connection."""
    # When two processes switch a new file at once, SQLite fails one without waiting.
    give_up_at = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA secure_delete = ON")


def unpadded_tables(connection: Connection) -> list[Table]:
    inspector = sql.inspect(connection)
    return [
        table
        for table in (segments, files, records)
        if all(column["name"] != PADDING for column in inspector.get_columns(table.name))
    ]


def pad(connection: Connection, table: Table) -> None:
    """Rebuild a table with a page of zeros before each body. No query needs to know of them.

    When SQLite moves rows between pages it can leave copies behind, which `secure_delete` misses.
    What lies past a row's first page is never moved, and is zeroed when the row goes.
    """
    page_size = connection.exec_driver_sql("PRAGMA page_size").scalar_one()
    padded = Table(
        f"{table.name}_padded",
        MetaData(),
        *(
            Column(
                column.name, column.type, primary_key=column.primary_key, nullable=column.nullable
            )
            for column in table.columns
            if column.name != "body"
        ),
        Column(PADDING, LargeBinary, server_default=sql.text(f"(zeroblob({page_size}))")),
        Column("body", LargeBinary, nullable=False),
    )
    padded.create(connection)
    connection.execute(sql.insert(padded).from_select(table.columns.keys(), sql.select(table)))
    table.drop(connection)
    connection.exec_driver_sql(f"ALTER TABLE {padded.name} RENAME TO {table.name}")
    for index in table.indexes:
        index.create(connection)


def empty_log(path: str) -> bool:
    """Move the write-ahead log into the file, and cut it to nothing. False if a reader holds it."""
    give_up_at = time.monotonic() + _LOG_SECONDS
    # Writers wait for as long as a checkpoint does, so each try is short.
    with closing(sqlite3.connect(path, timeout=0.1)) as connection:
        while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            if time.monotonic() > give_up_at:
                return False
            time.sleep(0.05)
    return True
