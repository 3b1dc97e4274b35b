import sys

import pytest

CHECKS = """
import re
import sys
from decimal import Decimal

def positive(record):
    print("checking")
    assert type(record["n"]) in (int, Decimal)
    if record.pop("n") <= 0:
        raise ValueError("n must be positive")

def is_positive(record):
    return record["n"] > 0

def is_positive_to_numpy(record):
    import numpy
    return numpy.float64(record["n"]) > 0

def matches(record):
    return re.match("[0-9]", str(record["n"]))

def matches_if_set(record):
    if record["n"] != 1.5:
        found = re.fullmatch("[0-9.]+", str(record["n"]))
        print("checked")
        return found

def finds(record):
    return re.findall("^[0-9]", str(record["n"]))

def says_no(record):
    if record["n"] <= 0:
        return False

passes_on = lambda record: positive(record)
passes_on_a_match = lambda record: matches(record)

def wraps(record):
    try:
        positive(record)
    except ValueError as error:
        group = ExceptionGroup("refused", [KeyError("sku")])
        group.add_note("see the wiki")
        raise group from error

def exits(record):
    if record["n"] <= 0:
        sys.exit("no")

def deep(record, left=50):
    return (deep if left % 2 else deeper)(record, left - 1) if left else positive(record)

def deeper(record, left):
    return deep(record, left)

def yields(record):
    yield
"""
RUN = """SCHEMA t ["id"] {"id":{"type":"integer"},"n":{"type":"number"}}
RECORD t {"id":1,"n":1.5}
RECORD t {"id":2,"n":-1}
RECORD t {"id":3,"_sdc_deleted_at":"2024-01-01"}
"""


@pytest.fixture(autouse=True)
def checks(warehouse, monkeypatch):
    (warehouse.folder / "shop_checks.py").write_text(CHECKS)
    monkeypatch.chdir(warehouse.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("shop_checks", None)


def contract(function, mode="freeze-and-discard"):
    return {"rules": mode, "validators": [f"shop_checks:{function}"]}


REFUSING = "is_positive is_positive_to_numpy exits matches matches_if_set finds says_no passes_on passes_on_a_match"


@pytest.mark.parametrize(
    ("function", "mode"),
    [("positive", "freeze-and-trim"), *((name, "freeze-and-discard") for name in REFUSING.split())],
)
def test_a_refused_record_is_kept_aside(warehouse, capsys, function, mode):
    warehouse.load(RUN, contract=contract(function, mode))
    assert warehouse.rows("select id, n from t order by id") == [[1, 1.5], [3, None]]
    assert warehouse.rows("select reason, action, record from bad") == [["rules", "discarded", '{"id":2,"n":-1}']]
    assert capsys.readouterr().out == ""


def test_an_exception_is_told_with_its_notes_members_and_cause(warehouse):
    warehouse.load(RUN, contract=contract("wraps"))
    [[message, trace]] = warehouse.rows("select message, trace from bad")
    assert message.endswith("raised ExceptionGroup: refused (1 sub-exception); see the wiki; KeyError: 'sku'")
    assert trace.index("ValueError: n must be positive") < trace.index("ExceptionGroup: refused")


def test_under_evolve_it_is_loaded_and_counted(warehouse):
    report = warehouse.load(RUN, contract=contract("positive", "evolve")).report.streams["t"]
    assert warehouse.column("select count(*) from t") == [3]
    assert [(sample.key, sample.message) for found in report.samples.values() for sample in found] == [
        ('{"id":2}', "shop_checks:positive raised ValueError: n must be positive")
    ]


def test_a_long_trace_keeps_both_ends(warehouse):
    warehouse.load(RUN, contract=contract("deep"))
    (trace,) = warehouse.column("select trace from bad")
    assert trace.splitlines()[1].endswith("in deep")
    assert "frames left out" in trace
    assert "in positive" in trace
    assert trace.endswith("ValueError: n must be positive")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("shop_checks:missing", "cannot be imported"),
        ("no_such_module:f", "no_such_module.py"),
        ("shop_checks:yields", "not a plain function"),
        ("shop_checks.positive", "module:function"),
    ],
)
def test_one_that_cannot_run_is_refused_before_any_record(warehouse, name, words):
    outcome = warehouse.load(RUN, contract={"validators": [name]})
    assert (outcome.exit, words in outcome.said, warehouse.path.exists()) == (2, True, False)
