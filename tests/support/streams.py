"""Seeded Singer streams: mostly clean records, with every kind of awkward value among them."""

import json
import random

AWKWARD = [
    *("null", "true", "false", "0", "-0", "-0.0", "1", "7", "-3", "12.0", "1.5", "1.10", "1e2", "1E-10", "0.075"),
    *("9007199254740993", "9223372036854775807", "9223372036854775808", "-9223372036854775809", "1" + "0" * 40),
    *("0.10000000000000001", "1.234567890123456789", "19.989999999999998436805981327779591083526611328125"),
    *(
        "99999999999999.99",
        "1.2345678901234567e+25",
        "123456789012345.60",
        '"99999999999999.99"',
        '"0.30000000000000004"',
    ),
    *("1e400", "1e-400", "5e-324", "NaN", "-Infinity", "99.999", "100", "100.00"),
    *('""', '"a"', '"b"', '"12"', '"007"', '"1.5"', '"1e2"', '"true"', '"NaN"', '"n/a"', '"null"', '"~"', '"\\u0031"'),
    *('"é京🌲"', '"\\ud83c\\udf32"', '"\\ud83c"', '"\\udf32"', '"a\\u0000\\n\\"b"', '"ab\\n"', '"abcdefgh"'),
    *('"2024-02-29"', '"2023-02-29"', '"2024-04-31"', '"0000-01-01"', '"0001-01-01"', '"9999-12-31"', '"20240101"'),
    *('"2024-06-01T12:00:00"', '"2024-06-01 12:00:00+02"', '"2024-06-01T12:00:00-0230"', '"2024-06-01t12:00z"'),
    *('"2024-06-01T12:00:00.123456789Z"', '"2024-06-01T00:00:00Z"', '"2024-06-01T24:00:00Z"', '"2024-06-01T12Z"'),
    *('"9999-12-31T23:59:59-01:00"', '"1000-01-01T00:00:00+23:59"', '"10:30:00"', '"10:30:00+02:00"', '"10:30"'),
    *("[]", "{}", "[null]", "[1, 2]", '[1, "x"]', '{"a": 1}', '{"zz": null}', '{"a": {"a": [[[[1]]]]}}', '["\\ud800"]'),
]

# A schema, and values that it takes.
LEAVES = [
    ({"type": "integer"}, ["1", "2", "-5", "4611686018427387904"]),
    ({"type": "integer", "minimum": 0.5, "maximum": 100, "exclusiveMaximum": True}, ["1", "99"]),
    ({"type": "integer", "enum": [1, 7, "a", None]}, ["1", "7"]),
    ({"type": "integer", "multipleOf": 2}, ["2", "4"]),
    ({"type": "integer", "maximum": 2**64}, ["3", "18446744073709551615"]),
    ({"type": "number"}, ["0.5", "3", "0.30000000000000004", "1.5e-7"]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 100}, ["0.5", "100"]),
    ({"type": "number", "multipleOf": 0.01, "minimum": 0, "exclusiveMaximum": 100}, ["0.07", "19.99", "0"]),
    ({"type": "number", "multipleOf": 0.25}, ["0.25", "1.5"]),
    ({"type": "string", "format": "singer.decimal"}, ['"1.5"', '"-12345678901234567890.123456789"']),
    ({"type": "boolean"}, ["true", "false"]),
    ({"type": "string"}, ['"a"', '""', '"é"']),
    ({"type": "string", "minLength": 1, "maxLength": 3}, ['"a"', '"京都市"']),
    ({"type": "string", "pattern": "^[a-z]+$"}, ['"a"', '"abc"']),
    ({"type": "string", "enum": ["a", "12", None]}, ['"a"', '"12"']),
    ({"type": "string", "format": "date-time"}, ['"2024-06-01T12:00:00Z"', '"1969-12-31 23:59:59.5+05:30"']),
    ({"type": "string", "format": "date"}, ['"2024-06-01"', '"1900-12-31"']),
    ({"type": "string", "format": "time"}, ['"10:30:00.5"']),
    ({"type": ["string", "number"]}, ['"a"', "1.50"]),
    ({"anyOf": [{"type": "string", "format": "date-time"}, {"type": ["string", "null"]}]}, ['"2024-06-01T12:00:00Z"']),
    ({"oneOf": [{"type": "integer", "maximum": 7}, {"type": "integer", "minimum": 7}]}, ["1", "9"]),
    ({"allOf": [{"type": "string"}, {"not": {"const": "b"}}]}, ['"a"']),
    ({}, ['{"k": [1.10, "\\u00e9"]}', "3", '"s"']),
    ({"type": ["array", "object"], "items": {"type": "integer"}}, ["[1]", "{}"]),
]
NAMES = ["a", "b", "B", "c d", 'q"', "größe", "_sdc_lsn"]
MODES = ["evolve", "evolve", "freeze-and-trim", "freeze-and-discard"]


class Generator:
    def __init__(self, seed, awkward=AWKWARD):
        self.awkward = awkward
        self.rng = random.Random(seed)
        self.noise = self.rng.choice([0.02, 0.1, 0.3])

    def settings(self):
        rng = self.rng
        settings = {"contract": {what: rng.choice(MODES) for what in ("tables", "columns", "types", "rules")}}
        choices = {
            "cast": False,
            "missing_fields": "keep",
            "deletes": "hard",
            "numbers": "decimal",
            "text_widths": True,
            "write": rng.choice(["append", "replace"]),
            "exclude": [rng.choice(["b*", "a.a*"])],
            "columns": {"a": rng.choice(["text", "decimal(10,2)", "integer", "json", "timestamp"])},
            "limits": {"depth": rng.choice([2, 3, 4]), "columns": 6},
        }
        settings["not_hidden"] = ["*"]
        return settings | {key: value for key, value in choices.items() if rng.random() < 0.2}

    def _field(self, depth):
        """A schema, and a function that gives a value for it as JSON text."""
        rng = self.rng
        roll = rng.random() if depth < 3 else 1
        if roll < 0.15:
            schema, make = self._object(depth + 1)
        elif roll < 0.3:
            items, item = self._field(depth + 1)
            schema = {"type": "array", "items": items} | rng.choice([{}, {}, {"maxItems": 2}, {"uniqueItems": True}])

            def make():
                return f"[{', '.join(item() for _ in range(rng.randrange(4)))}]"
        else:
            schema, values = rng.choice(LEAVES)

            def make():
                return rng.choice(values)

        if isinstance(schema.get("type"), str) and rng.random() < 0.7:
            either = [schema | {"type": [schema["type"], "null"]}, {"anyOf": [schema, {"type": "null"}]}]
            schema = either[rng.random() < 0.2]
        return schema, lambda: rng.choice(self.awkward) if rng.random() < self.noise else make()

    def _object(self, depth, more=list):
        rng = self.rng
        fields = {
            name: self._field(depth)
            for name in rng.sample(NAMES, rng.randint(1, 4))
            if name != 'q"' or rng.random() < 0.2
        }
        schema = {"type": "object", "properties": {name: schema for name, (schema, _) in fields.items()}}
        schema["required"] = [name for name in fields if rng.random() < 0.15]

        def make():
            pairs = [(name, value()) for name, (_, value) in fields.items() if rng.random() > self.noise / 2]
            pairs += [("new", rng.choice(["null", rng.choice(self.awkward)]))] if rng.random() < self.noise / 2 else []
            return "{" + ", ".join(f"{json.dumps(name)}: {value}" for name, value in pairs + more()) + "}"

        return schema, make

    def _key_and_delete(self):
        rng = self.rng
        key = rng.choice(self.awkward) if rng.random() < self.noise / 4 else str(rng.randrange(40))
        deleted = rng.choice(["null", '"2024-05-05T00:00:00Z"'])
        return [("id", key), *([("_sdc_deleted_at", deleted)] if rng.random() < 0.1 else [])]

    def run(self, streams, version):
        """`streams` holds each stream's keys; its schema may change from run to run, or not be sent."""
        rng = self.rng
        lines, makers = [], {}

        def declare(stream):
            schema, makers[stream] = self._object(0, self._key_and_delete)
            schema["properties"]["id"] = {"type": "integer"}
            if streams[stream] is not None:
                message = {"type": "SCHEMA", "stream": stream, "schema": schema, "key_properties": streams[stream]}
                lines.append(json.dumps(message))

        for stream in streams:
            declare(stream)
        versioned = rng.random() < 0.3
        for number in range(rng.randrange(20, 120)):
            stream = rng.choice(list(streams))
            more = f', "version": {version}' if versioned else ""
            if rng.random() < 0.5:
                when = rng.choice(self.awkward) if rng.random() < self.noise else '"2024-06-01T00:00:00Z"'
                more += f', "time_extracted": {when}'
            lines.append(f'{{"type": "RECORD", "stream": "{stream}", "record": {makers[stream]()}{more}}}')
            if rng.random() < 0.04:
                lines.append(json.dumps({"type": "STATE", "value": {"n": number}}))
            if rng.random() < 0.005:
                declare(stream)
        if versioned:
            lines += [json.dumps({"type": "ACTIVATE_VERSION", "stream": s, "version": version}) for s in streams]
        return "\n".join([*lines, ""]).encode()
