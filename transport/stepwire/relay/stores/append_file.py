"""The file beside an SQLite store that takes appends first.

A transaction for each token would write several pages, and would wait for every checkpoint. This
file takes one short write, which outlasts the process just as well. Its records move into the
database many at a time, and always ahead of a commit that is synced.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgpack

from stepwire.relay.stores.base import StoreUnavailable

_HEADER = struct.Struct("<II")
"""An entry's length and checksum. The entry is the position before a record, and its row."""

Row = tuple[int, str, bytes]
"""A record's position, channel and body, as the log's table has them."""


def path_beside(database: Path) -> Path:
    database = database.resolve()
    return database.with_name(f"{database.name}-appends")


class AppendFile:
    """Records that need no other change. Only the holder of the database's lock may open it."""

    def __init__(self, database: Path, *, read_only: bool = False) -> None:
        self.is_read_only = read_only
        self.rows: list[Row] = []
        """The records that have yet to move, oldest first."""
        self._end = 0
        self._pack = msgpack.Packer().pack
        self._path = path_beside(database)
        flags = os.O_RDONLY if read_only else os.O_RDWR | os.O_CREAT
        self._file = os.open(self._path, flags, database.stat().st_mode & 0o777)

    def left_over(self) -> Iterator[tuple[int, Row]]:
        """What the last process wrote, up to any torn entry. Some of it may have moved already."""
        content, start = self._path.read_bytes(), 0
        while start + _HEADER.size < len(content):
            length, checksum = _HEADER.unpack_from(content, start)
            start += _HEADER.size + length
            entry = content[start - length : start]
            if not entry or zlib.crc32(entry) != checksum:
                return
            self._end = start
            yield msgpack.unpackb(entry, use_list=False)

    def add(self, after: int, row: Row) -> bool:
        """False if it could not be written whole. The next entry then takes its place."""
        entry = self._pack((after, row))
        entry = _HEADER.pack(len(entry), zlib.crc32(entry)) + entry
        try:
            if os.pwrite(self._file, entry, self._end) < len(entry):
                return False
        except OSError:
            return False
        self._end += len(entry)
        self.rows.append(row)
        return True

    def note_moved(self, count: int) -> None:
        """The database has the oldest rows. Once it has all, the file's space is used again."""
        del self.rows[:count]
        if not self.rows:
            self._end = 0

    def wipe(self) -> None:
        """Clear the file of the text that has moved. All of it must have."""
        try:
            os.ftruncate(self._file, 0)
            self._end = 0
        except OSError as error:
            raise StoreUnavailable(str(error)) from error

    def close(self) -> None:
        if not (self.is_read_only or os.fstat(self._file).st_size):
            self._path.unlink(missing_ok=True)
        os.close(self._file)
