"""Sources that change at random. Each has `settings`, `change()`, and `contents()`: by table, its columns and rows."""

import itertools

from tapgate.pipeline.stored import reset_state

LOG = {"replication": "log_based"}
INCREMENTAL = {"replication_key": "step"}


class _DatabaseHistory:
    """`logged` and `other` are log-based, `edits` and the keyless `events` incremental, and `whole` has no keys."""

    def __init__(self, connection, chance):
        self.cursor, self.chance, self.numbers = connection.cursor(), chance, itertools.count(1)
        methods = {"logged": LOG, "other": LOG, "edits": INCREMENTAL, "events": INCREMENTAL, "whole": {}}
        streams = {f"{self.schema}-{table}": settings for table, settings in methods.items()}
        self.tables, self.settings, self.step = list(methods), {"select": list(streams), "streams": streams}, 1
        self.set_up()
        self.run(
            "create table edits (id int primary key, step int, n int)",
            "create table events (id int, step int, n int)",
            "create table whole (id int, n int)",
        )

    def run(self, *statements):
        for sql in statements:
            print(sql)
            self.cursor.execute(sql)

    def rows(self, sql):
        self.cursor.execute(sql)
        return [tuple(row) for row in self.cursor.fetchall()]

    def columns(self, table):
        self.rows(f"select * from {table} where 1 = 0")
        return [column[0] for column in self.cursor.description]

    def contents(self):
        return {
            f"{self.schema}_{table}": (self.columns(table), self.rows(f"select * from {table}"))
            for table in self.tables
        }

    def change(self):
        for _ in range(self.chance.randrange(1, 4)):
            for _ in range(self.chance.randrange(8)):
                self.write(self.chance.choice(self.tables))
            if self.chance.random() < 0.6:
                self.chance.choice(self.migrations())()

    def write(self, table):
        chance, value = self.chance, self.chance.randrange(100)
        self.step += chance.randrange(2)  # so that some rows share the bookmark
        ids = [id for (id,) in self.rows(f"select id from {table} order by id")]
        kinds = {"events": ["insert"], "edits": ["insert", "update"]}.get(table, ["insert", "update", "delete", "move"])
        kind, id = chance.choice([*kinds, "insert"]) if ids else "insert", chance.choice(ids or [0])
        step = {"step": self.step} if table in ("edits", "events") else {}
        if kind == "insert":
            for _ in range(chance.randrange(1, 4)):
                id = value % 3 if table in ("events", "whole") else next(self.numbers)
                values = {"id": id, "n": self.number(table, value)} | step | self.more_values(table)
                self.run(f"insert into {table} ({', '.join(values)}) values ({', '.join(map(str, values.values()))})")
        elif kind == "update":
            changes = ", ".join(f"{name} = {new}" for name, new in ({"n": self.number(table, value)} | step).items())
            self.run(f"update {table} set {changes} where id between {id} and {id + 3}")
        elif kind == "move":
            self.run(f"update {table} set id = {next(self.numbers)} where id = {id}")
        else:
            self.run(f"delete from {table} where id = {id}")

    def number(self, table, value):
        return value + 0.25 if table == "logged" else value  # the server rounds it until the column is widened

    def migrations(self):
        return [
            self.add_column,
            self.drop_column,
            self.rename_and_back,
            self.widen,
            self.rewrite,
            self.relabel,
            self.swap,
        ]

    def add_column(self):
        name = self.chance.choice(["note", "zone"])
        if name in self.columns("logged"):
            self.run(f"alter table logged drop column {name}")
        default = self.chance.choice(["", f"default 'v{next(self.numbers)}'"])
        self.run(f"alter table logged add column {name} varchar(20) {default}")
        if default and self.chance.random() < 0.5:
            self.run(f"alter table logged alter column {name} drop default")
            if self.schema == "shop":  # MySQL would now refuse an insert that leaves the column out
                self.run(f"alter table logged alter column {name} set default null")

    def drop_column(self):
        for name in set(self.columns("logged")).intersection([self.chance.choice(["note", "zone"])]):
            self.run(f"alter table logged drop column {name}")

    def rename_and_back(self):
        self.run("alter table logged rename column n to m", "update logged set m = 1 where id % 3 = 0")
        self.run("alter table logged rename column m to n")

    def next_label(self):
        was, self.label = self.label, f"label{next(self.numbers)}"
        return was


class PostgresHistory(_DatabaseHistory):
    """`other` is partitioned."""

    schema, label = "public", "new"

    def set_up(self):
        self.years = []
        self.run(
            "create type mood as enum ('new', 'old')",
            "create table logged (id int primary key, n int, mood mood)",
            "create table other (id int, year int, n int, primary key (id, year)) partition by list (year)",
        )
        self.add_partition()

    def more_values(self, table):
        if table == "other":
            return {"year": self.chance.choice(self.years)}
        return {"mood": repr(self.chance.choice([self.label, "old"]))} if table == "logged" else {}

    def migrations(self):
        return [*super().migrations(), self.add_partition, self.add_partition, self.drop_partition, self.vacuum]

    def widen(self):
        self.run("alter table logged alter n type numeric(20, 2)")

    def rewrite(self):
        column = "pg_attribute where attrelid = 'logged'::regclass and attname = 'n'"
        ((type_,),) = self.rows(f"select format_type(atttypid, atttypmod) from {column}")
        self.run(f"alter table logged alter n type {type_} using n + 1")

    def relabel(self):
        self.run(f"alter type mood rename value '{self.next_label()}' to '{self.label}'")

    def swap(self):
        self.run(
            "create table fresh (like logged including all)", "insert into fresh select * from logged where id % 4 > 0"
        )
        self.run("drop table logged", "alter table fresh rename to logged")

    def vacuum(self):
        self.run(self.chance.choice(["vacuum full logged", "vacuum full other", "truncate logged"]))

    def add_partition(self):
        self.years.append(year := next(self.numbers))
        self.run(f"create table other_{year} (like other)", f"insert into other_{year} values (0, {year}, 0)")
        self.run(f"alter table other attach partition other_{year} for values in ({year})")

    def drop_partition(self):
        year = self.chance.choice(self.years)
        if len(self.years) == 1 or self.chance.random() < 0.3:
            self.run(f"truncate other_{year}")
            return
        self.years.remove(year)
        self.run(self.chance.choice([f"drop table other_{year}", f"alter table other detach partition other_{year}"]))


class MySqlHistory(_DatabaseHistory):
    """`other` has a cascading foreign key to `parents`, which is not selected."""

    schema, label = "shop", "new"

    def set_up(self):
        self.run(
            "create database shop",
            "use shop",
            "create table logged (id int primary key, n int, mood enum('new', 'old'))",
            "create table parents (id int primary key)",
            "create table other (id int primary key, n int, parent int,"
            " foreign key (parent) references parents (id) on delete cascade on update cascade)",
        )

    def more_values(self, table):
        if table == "other":
            self.run(f"insert ignore into parents values ({(parent := self.chance.randrange(5))})")
            return {"parent": parent}
        return {"mood": repr(self.chance.choice([self.label, "old"]))} if table == "logged" else {}

    def migrations(self):
        return [*super().migrations(), self.cascade, self.cascade, self.same_name]

    def widen(self):
        self.run("alter table logged modify n decimal(20, 2)")

    def rewrite(self):
        self.run(self.chance.choice(["truncate logged", "optimize table logged", "alter table logged force"]))

    def relabel(self):
        was = self.next_label()
        self.run(
            f"alter table logged modify mood enum('{was}', 'old', '{self.label}')",
            f"update logged set mood = '{self.label}' where mood = '{was}'",
            f"alter table logged modify mood enum('{self.label}', 'old')",
        )

    def swap(self):
        self.run(
            "create table _logged_gho like logged", "insert into _logged_gho select * from logged where id % 4 > 0"
        )
        self.run("rename table logged to _logged_del, _logged_gho to logged", "drop table _logged_del")

    def cascade(self):
        change = self.chance.choice(["delete from parents", f"update parents set id = {100 + next(self.numbers)}"])
        self.run(f"{change} where id = {self.chance.randrange(5)}")

    def same_name(self):
        self.run("create database aside", "create table aside.logged (id int)", "truncate aside.logged")
        self.run("drop table aside.logged", "drop database aside")


class FileHistory:
    """Two streams read one folder: `keyed`, where the last of `files` wins, and `plain`."""

    def __init__(self, replica, chance):
        self.replica, self.chance, self.numbers = replica, chance, itertools.count(1)
        self.folder, self.files = replica.path / "in", {}
        self.is_arriving = False  # a file has been added since the last sync
        self.folder.mkdir()
        self.settings = {"files": {"keyed": {"path": "in/*.csv", "keys": ["id"]}, "plain": {"path": "in/*.csv"}}}
        self.add()
        self.untouched = sorted(self.files)

    def contents(self):
        self.untouched, self.is_arriving = sorted(self.files), False
        rows = [row for rows in self.files.values() for row in rows]
        return {"keyed": (["id", "n"], list({row[0]: row for row in rows}.values())), "plain": (["id", "n"], rows)}

    def change(self):
        changes = [self.add, self.add, self.grow, self.correct, self.correct, self.shrink, self.move, self.reset]
        # One change of a file between two syncs, as one that is both moved and edited is another file.
        for change in self.chance.choices(changes, k=min(len(self.untouched), 2)):
            name = self.untouched.pop(self.chance.randrange(len(self.untouched)))
            print(change.__name__, name)
            change(name)
        print(self.files)

    def row(self):
        return self.chance.randrange(25), next(self.numbers)

    def free_name(self, *prefixes):
        """Only the names that begin with a number show an order."""
        names = (f"{prefix}{number}.csv" for prefix in prefixes for number in range(10, 99))
        if self.is_arriving:
            print("-- sync, so that the order of arrival is known")
            self.replica.sync()
        return self.chance.choice([name for name in names if name not in self.files])

    def save(self, name, rows):
        self.files[name] = rows
        (self.folder / name).write_text("id,n\n" + "".join(f"{id},{n}\n" for id, n in rows))

    def add(self, _=None):
        new, self.is_arriving = self.free_name("", "day-31-"), True
        later = itertools.dropwhile(lambda name: not (name[0].isdigit() and name > new), list(self.files))
        self.save(new, [self.row() for _ in range(self.chance.randrange(8, 14))])
        for name in later:
            self.files[name] = self.files.pop(name)

    def grow(self, name):
        id, n = self.row()
        if self.chance.random() < 0.5:
            with (self.folder / name).open("a") as file:
                file.write(f"{id},{n}"[: self.chance.choice([1, -1])])
            print("-- sync of a half-written line")
            self.replica.sync()
        self.save(name, [*self.files[name], (id, n), self.row()])

    def correct(self, name):
        rows = list(self.files[name])
        rows[self.chance.randrange(len(rows))] = self.row()
        self.save(name, rows)

    def shrink(self, name):
        rows = list(self.files[name])
        if len(rows) > 6:
            del rows[self.chance.randrange(len(rows))]
        self.save(name, rows)

    def move(self, name):
        new = self.free_name("moved-01-")
        (self.folder / name).rename(self.folder / new)
        self.files = {new if old == name else old: rows for old, rows in self.files.items()}

    def reset(self, _):
        reset_state(self.replica.destination, "db")
