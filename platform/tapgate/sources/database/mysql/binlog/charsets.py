"""Logged text is in its column's character set. Python's codecs differ from the server's, so the server decides."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TypeAlias

from tapgate.sources.database.mysql.connection import MySqlConnection, quoted

BINARY = 63  # the collation of bytes
Recode: TypeAlias = Callable[[bytes], bytes]

_UNICODE = {"utf16": "utf-16-be", "utf16le": "utf-16-le", "utf32": "utf-32-be", "ucs2": "utf-16-be"}


class Charsets:
    def __init__(self, connection: MySqlConnection) -> None:
        self._connection = connection
        self._recoders: dict[int, Recode] = {}

    def to_utf8(self, collation: int) -> Recode:
        if collation not in self._recoders:
            self._recoders[collation] = self._recoder(collation)
        return self._recoders[collation]

    def _recoder(self, collation: int) -> Recode:
        sql = (
            "SELECT CHARACTER_SET_NAME, MAXLEN FROM information_schema.{} "
            "JOIN information_schema.CHARACTER_SETS USING (CHARACTER_SET_NAME) WHERE ID = %s"
        )
        [(name, longest)] = self._connection.rows(sql.format("COLLATIONS"), collation) or self._connection.rows(
            sql.format("COLLATION_CHARACTER_SET_APPLICABILITY"),  # only here has MariaDB the ids of its newer ones
            collation,
        )
        if name == "binary" or name.startswith("utf8"):
            return bytes
        if name in _UNICODE:
            return lambda data: data.decode(_UNICODE[name], "surrogatepass").encode(errors="surrogatepass")
        convert = partial(self._converted, name)
        if longest == 1:
            table = convert(bytes(range(256))).decode()
            return lambda data: data.decode("latin-1").translate(table).encode()
        remembered = lru_cache(4096)(convert)
        return lambda data: data if data.isascii() else remembered(data) if len(data) < 256 else convert(data)

    def _converted(self, charset: str, data: bytes) -> bytes:
        sql = f"SELECT CONVERT(CONVERT(UNHEX(%s) USING {quoted(charset)}) USING utf8mb4)"
        text: str | None = self._connection.rows(sql, data.hex())[0][0]
        if text is None:  # MySQL refuses what is no text in that character set
            raise ValueError(charset)
        return text.encode()
