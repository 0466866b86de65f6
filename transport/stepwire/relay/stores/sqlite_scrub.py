"""Clearing the SQLite file of deleted text, while the relay goes on writing to it.

`secure_delete` zeroes a deleted row, but not the copies that it left behind when it moved between
pages. `VACUUM` would, but it holds up every commit until it is done. So each table is copied in
slices, with triggers to keep the copy current, and then the old one's pages are freed and zeroed.
"""

from stepwire.relay.stores.sqlite_file import BODY_TABLES, SqliteFile

_SLICE_ROWS = 200
_COLUMNS = {"log": "position, channel, body", "messages": "rowid, channel, serial, body"}
_DROP_TRIGGERS = [f"DROP TRIGGER IF EXISTS copy_{kind}" for kind in ("insert", "update", "delete")]


async def scrub(file: SqliteFile) -> None:
    [(erasures,)] = await file.look_up("SELECT erasures FROM unscrubbed")
    if not erasures:
        return
    await _drop_spare(file)  # of a scrub that was cut short
    for table in BODY_TABLES:
        try:
            await _replace_with_copy(file, table)
        except Exception:
            await _drop_spare(file)  # on a full disk, commits need its pages
            raise
        await _drop_spare(file)
    await file.empty_journal()
    await file.change({"done": erasures}, "UPDATE unscrubbed SET erasures = erasures - :done")


async def _replace_with_copy(file: SqliteFile, table: str) -> None:
    """The copy is named `spare` while it is filled, and the old table is afterwards."""
    columns = _COLUMNS[table]
    copy = f"INSERT OR IGNORE INTO spare ({columns}) SELECT {columns} FROM {table}"
    await file.change(
        {},
        f"CREATE TABLE spare {BODY_TABLES[table]}",
        f"CREATE TEMP TRIGGER copy_insert AFTER INSERT ON {table}"
        f" BEGIN {copy} WHERE rowid = new.rowid; END",
        f"CREATE TEMP TRIGGER copy_update AFTER UPDATE ON {table}"
        " BEGIN UPDATE spare SET body = new.body WHERE rowid = new.rowid; END",
        f"CREATE TEMP TRIGGER copy_delete AFTER DELETE ON {table}"
        " BEGIN DELETE FROM spare WHERE rowid = old.rowid; END",
    )
    [(last,)] = await file.scan(f"SELECT ifnull(max(rowid), 0) FROM {table}")
    rows = f"SELECT rowid AS id FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT {_SLICE_ROWS}"
    above = 0
    while above < last:
        [(through,)] = await file.scan(f"SELECT ifnull(max(id), ?) FROM ({rows})", last, above)
        span = {"above": above, "through": through}
        await file.change(span, f"{copy} WHERE rowid > :above AND rowid <= :through")
        above = through
    await file.change(
        {},
        *_DROP_TRIGGERS,
        f"ALTER TABLE {table} RENAME TO replaced",
        f"ALTER TABLE spare RENAME TO {table}",
        "ALTER TABLE replaced RENAME TO spare",
    )


async def _drop_spare(file: SqliteFile) -> None:
    await file.change({}, *_DROP_TRIGGERS)
    if await file.scan("SELECT 1 FROM sqlite_master WHERE name = 'spare'"):
        rows = f"SELECT rowid FROM spare NOT INDEXED LIMIT {_SLICE_ROWS}"
        while await file.change({}, f"DELETE FROM spare WHERE rowid IN ({rows})"):
            pass
        await file.change({}, "DROP TABLE spare")
