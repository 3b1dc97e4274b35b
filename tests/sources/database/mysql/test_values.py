"""Each value is loaded exactly, and hashes alike, whether a SELECT or the binlog brought it."""

import base64
import json
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest

from support.databases.mysql import LOGGED, only_mariadb


class Variant(str):
    """Text that the column's type cannot hold."""


def b64(data):
    return base64.b64encode(data).decode()


def utc(*fields):
    return datetime(*fields, tzinfo=UTC)


def same(*texts, as_=str):
    return {f"'{text}'": as_(text) for text in texts}


WIDE = "9" * 35 + "." + "0" * 29 + "1"
POINT = "000000000000F03F0000000000000040"
# By type, what is loaded for each literal. The server's zone is +05:30.
CASES = {
    "tinyint(1)": same(2, -128, as_=int),
    "year": {"0": 0, "1901": 1901, "2155": 2155},
    "tinyint unsigned": same(255, as_=int),
    "smallint": same(-32768, as_=int),
    "mediumint": same(-8388608, 8388607, as_=int),
    "int(8) unsigned zerofill": same(42, 2**32 - 1, as_=int),
    "bit(1)": {"0": False, "1": True},
    "bigint": same(-(2**63), 2**63 - 1, as_=int),
    "bigint unsigned": same(2**64 - 1, 0, as_=Decimal),
    "bit(10)": {"b'1000000001'": 513},
    "bit(64)": {"x'FFFFFFFFFFFFFFFF'": 2**64 - 1},
    "decimal(38,10)": same("9" * 28 + ".0000000001", "-0.0000000001", "0", "-1000000000.5", as_=Decimal),
    "decimal(5,0)": same("-99999", as_=Decimal),
    "decimal(9,9)": same("-0.000000001", as_=Decimal),
    "decimal(65,30)": same(WIDE, f"-{WIDE}") | {"0.5": "0.5" + "0" * 29},
    "decimal(50,1) zerofill": same("1.5"),
    "float": {"1.1": 1.1, "16777216": 16777216.0, "1.2345678": 1.2345678, "3.4e38": 3.4e38, "-0e0": 0.0},
    "float(7,2)": {"12345.67": 12345.67},
    "double": same(0.1, 1.7976931348623157e308, 5e-324, 0.30000000000000004, as_=float) | {"-0e0": 0.0},
    "date": same("0001-01-01", "9999-12-31", as_=date.fromisoformat)
    | same("0000-00-00", "2020-00-15", "2021-02-30", as_=Variant),
    "datetime": {"'2024-03-31 02:30:00'": utc(2024, 3, 31, 2, 30)} | same("2020-01-00 01:02:03", as_=Variant),
    "datetime(3)": {"'9999-12-31 23:59:59.017'": utc(9999, 12, 31, 23, 59, 59, 17000)}
    | same("0000-00-00 00:00:00.000", as_=Variant),
    "timestamp(6) NULL": {"'2024-01-01 00:00:00.000001'": utc(2023, 12, 31, 18, 30, 0, 1)}
    | same("0000-00-00 00:00:00.000000", as_=Variant),
    "time": {"'23:59:59'": time(23, 59, 59)} | same("24:00:00", "-838:59:59", "-01:00:00", as_=Variant),
    "time(1)": {"'00:00:00.5'": time(0, 0, 0, 500000)} | same("-00:00:00.1", as_=Variant),
    "time(4)": same("-00:00:01.0001", as_=Variant),
    "time(6)": {"'01:02:03.000004'": time(1, 2, 3, 4)} | same("-100:00:00.999999", as_=Variant),
    "point": {
        "POINT(1, 2)": f"0101000000{POINT}",
        "ST_GeomFromText('POINT(1 2)', 3857)": f"0101000020110F0000{POINT}",
    },
    "char(100)": {"' a  '": " a", "'😀'": "😀", "''": ""},
    "varchar(300)": same("a  ", "é" * 300, "NULL") | {"x'610062'": "a\0b"},
    "mediumtext": same("x" * 70_000),
    "varchar(9) CHARACTER SET latin1": same("€é") | {"x'81'": "\x81"},
    "text CHARACTER SET cp1251": same("Привет"),
    "varchar(9) CHARACTER SET sjis": same("日本語", "abc"),
    "char(9) CHARACTER SET utf16": same("😀é"),
    "text CHARACTER SET gbk": same("茶叶"),
    "char(4) CHARACTER SET ucs2": same("žą"),
    "binary(4)": {"x'0100'": b64(b"\1\0\0\0"), "x'FF202020'": b64(b"\xff   ")},
    "varbinary(4)": {"x'FF00'": b64(b"\xff\0"), "''": ""},
    "longblob": {"x'00FE'": b64(b"\0\xfe")},
    "enum('a','é','') CHARACTER SET latin1": same("é", "") | {"'unlisted'": ""},
    "set('x','y','ü')": {"'ü,x'": "x,ü", "''": ""},
    "set('да','нет') CHARACTER SET cp1251": same("да,нет"),
}
MARIADB_CASES = {
    "uuid": same("123e4567-e89b-12d3-a456-426655440000", "0190163d-8694-739b-aea5-966c26f8ad91"),
    "inet4": same("10.0.0.0"),
    "inet6": same("::", "::1", "2001:db8::", "::ffff:1.2.3.4", "::1.2.3.4", "1::2:3:4:5:6:7", "1:0:2::3:4:5"),
    "text COMPRESSED": same("short", "long " * 99, ""),
    "varchar(255) COMPRESSED CHARACTER SET latin1": same("é" * 255),
    "varchar(9) COLLATE utf8mb4_uca1400_ai_ci": same("é"),
}


def on_both_routes(shop, literals, hashed=True):
    """By column, the values of a snapshot, after checking that the log gives the same, in the clear and hashed."""
    names = [f"c{number}" for number in range(len(literals))]
    columns = ", ".join(f"{name} {type_}" for name, type_ in zip(names, literals, strict=True))
    count = max(map(len, literals.values())) + 1
    cells = [[*given, *["NULL"] * count][:count] for given in literals.values()]
    masks = [{"field": name, "type": "HASH", "key": False} for name in names]
    tables = {"t": LOGGED, "masked": LOGGED | {"transforms": masks}} if hashed else {"t": LOGGED}
    shop.run("SET sql_mode = 'ALLOW_INVALID_DATES'")
    shop.run(*(f"CREATE TABLE {table} (id int PRIMARY KEY, {columns})" for table in tables))
    shop.configure(**tables)
    for first in (0, count):
        rows = ", ".join(f"({id}, {', '.join(row)})" for id, row in enumerate(zip(*cells, strict=True), first))
        shop.run(*(f"INSERT INTO {table} VALUES {rows}" for table in tables))
        assert shop.sync() == count * len(tables)
    for table in reversed(tables):
        fields = [row[0] for row in shop.folder.rows(f"describe shop.shop_{table}") if row[0].startswith("c")]
        loaded = dict(zip(fields, zip(*shop.loaded(", ".join(fields), table), strict=True), strict=True))
        assert {name: values[count:] for name, values in loaded.items()} == {
            name: values[:count] for name, values in loaded.items()
        }
    found = {}
    for name, (type_, given) in zip(names, literals.items(), strict=True):
        variants = loaded.get(f"{name}__v_string", [None] * count)
        values = [value if text is None else Variant(text) for value, text in zip(loaded[name], variants, strict=False)]
        assert values[count - 1] is None
        found[type_] = dict(zip(given, values, strict=False))
    return found


def test_every_type(shop):
    cases = CASES if shop.server.is_mysql else CASES | MARIADB_CASES
    assert on_both_routes(shop, cases) == cases


@pytest.mark.parametrize("build", ["mariadb", "mysql-8.4", "mysql-8.0.20"])
def test_integers_after_a_year_keep_their_sign(shop):
    shop.run("CREATE TABLE t (id int PRIMARY KEY, built year, balance int, meters int unsigned, tilt int)")
    shop.configure(t=LOGGED)
    shop.sync()
    shop.run("INSERT INTO t VALUES (1, 2024, -5, 4000000000, -7)")
    shop.sync()
    assert shop.loaded("built, balance, meters, tilt") == [(2024, -5, 4_000_000_000, -7)]


def test_json(shop):
    numbers = "[1.0, 1e20, 1.5e-7, 1e-20, 1e15, 123456789012345.6, -32769, 70000, 18446744073709551615, -4294967296]"
    documents = ['{"b": [true, null, {"é": "😀"}], "aa": {}}', numbers, '"text"', json.dumps({"k": ["x" * 70_000, 9]})]
    built = {
        "JSON_ARRAY(12.50, DATE '2024-02-29')": [12.5, "2024-02-29"],
        "JSON_ARRAY(TIME '-01:02:03.000004', TIMESTAMP '2024-01-02 03:04:05.000006')": [
            "-01:02:03.000004",
            "2024-01-02 03:04:05.000006",
        ],
    }
    expected = same(*documents, as_=json.loads) | built
    found = on_both_routes(shop, {"json": expected})["json"]
    assert {literal: json.loads(text) for literal, text in found.items()} == expected


def test_random_decimals_and_times(shop):
    chance = random.Random(5)

    def digits(most):
        return "".join(chance.choices("0123456789", k=chance.randint(0, most)))

    def sign():
        return chance.choice(("", "-"))

    literals = {}
    for precision in range(1, 66, 4):
        scale = chance.randint(0, min(precision, 30))
        numbers = [f"{sign()}0{digits(precision - scale)}.{digits(scale)}" for _ in range(20)]
        literals[f"decimal({precision},{scale})"] = same(*numbers)
    for places in range(7):
        clocks = [f"{sign()}{chance.randrange(838)}:0{digits(1)}:0{digits(1)}.{digits(places)}0" for _ in range(20)]
        literals[f"time({places})"] = same(*clocks)
    for type_, found in on_both_routes(shop, literals, hashed=False).items():
        if type_.startswith("decimal"):
            assert list(map(Decimal, found.values())) == list(map(Decimal, literals[type_].values()))


def test_random_moments_are_alike_on_both_routes(shop):
    chance = random.Random(6)

    def moments(first_year, last_year):
        day = f"{chance.randint(first_year, last_year):04}-{chance.randint(1, 12)}-{chance.randint(1, 28)}"
        clock = ":".join(str(chance.randrange(most)) for most in (24, 60, 60))
        return f"{day} {clock}.{chance.randrange(10**6):06}"

    literals = {"date": same(*(moments(1, 9998).split()[0] for _ in range(10)), "2024-02-29")}
    for places in range(7):
        literals[f"datetime({places})"] = same(*(moments(1, 9998) for _ in range(10)))
        literals[f"timestamp({places})"] = same(*(moments(1971, 2037) for _ in range(10)))
    for found in on_both_routes(shop, literals).values():
        assert None not in found.values()


@only_mariadb
def test_json_that_only_mariadb_takes_is_loaded_as_text(shop):
    shop.run("SET check_constraint_checks = OFF")
    found = on_both_routes(shop, {"json": same("{broken", "[1]")})["json"]
    assert list(map(json.loads, found.values())) == ["{broken", [1]]


def test_changes_of_a_table_of_300_columns(shop):
    shop.run(f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'c{number} int' for number in range(299))})")
    shop.configure(t=LOGGED)
    shop.sync()
    shop.run("INSERT INTO t (id, c7, c298) VALUES (1, 2, 3), (4, NULL, 5), (6, 7, NULL)")
    shop.run("UPDATE t SET id = id + 10, c8 = 9 WHERE id < 5; DELETE FROM t WHERE id = 14")
    shop.sync()
    shop.assert_equal("id, c7, c8, c298")


def test_a_value_longer_than_a_packet(shop):
    shop.run("CREATE TABLE t (id int PRIMARY KEY, v longtext, after int)")
    shop.configure(t=LOGGED)
    for id in (1, 2):
        shop.run(f"INSERT INTO t VALUES ({id}, REPEAT('ab', 8500000), 7)")
        shop.sync()
    shop.assert_equal("id, md5(v), after")


@only_mariadb
def test_hidden_and_generated_columns(shop):
    shop.run("CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE, twice int AS (id * 2), shy int INVISIBLE DEFAULT 4)")
    shop.configure(t=LOGGED)
    for id in (1, 2):
        shop.run(f"INSERT INTO t (id, v) VALUES ({id}, 'v{id}')")
        shop.sync()
    shop.assert_equal("id, v, twice, shy")
