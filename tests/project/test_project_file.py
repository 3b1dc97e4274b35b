from decimal import Decimal

import pytest

from support.harness import stream
from tapgate.core.errors import ConfigError
from tapgate.core.report import Observer
from tapgate.core.settings import CheckpointSettings, Contract, MaxBad, Mode
from tapgate.project.config.options import parse_run_contract
from tapgate.project.project import find_project, read_project
from tapgate.schema.types import Numeric, Text

START = """\
destinations:
  warehouse: {url: "duckdb:///w.duckdb"}
sources:
  shop:
    tap: {command: tap-x}
"""


def source_with(project, *lines):
    """The first of the lines is line 6."""
    return read_project(project.write("tapgate.yaml", START + "".join(f"    {line}\n" for line in lines))).source(
        "shop"
    )


def test_run_overrides_stream_overrides_source_key_by_key(project):
    options = source_with(
        project,
        "contract: {tables: freeze, columns: discard_value, data_type: discard_row, max_bad: 0.5%}",
        "deletes: hard",
        "columns: {a: text}",
        "checkpoint: {seconds: 0.5}",
        "streams:",
        "  orders: {contract: {columns: evolve, max_bad: none}, columns: {b: 'decimal(9,2)'}, keys: []}",
    ).options
    settings = options.settings(parse_run_contract(["tables=evolve"], "--contract"))
    half_percent = MaxBad(Decimal("0.5"), percent=True)
    assert settings.of("other").contract == Contract(Mode.EVOLVE, Mode.TRIM, Mode.DISCARD, Mode.EVOLVE, half_percent)
    orders = settings.of("orders")
    assert orders.contract == Contract(types=Mode.DISCARD)
    assert (orders.deletes, orders.keys, orders.columns) == ("hard", (), {"a": Text(), "b": Numeric(9, 2)})
    assert settings.checkpoint == CheckpointSettings(seconds=0.5)


def test_one_mode_sets_all_four_and_keeps_max_bad(project):
    options = source_with(project, "contract: {max_bad: 0}").options
    contract = options.settings(parse_run_contract(["freeze-and-raise,rules=evolve"], "--contract")).defaults.contract
    assert contract == Contract(Mode.RAISE, Mode.RAISE, Mode.RAISE, Mode.EVOLVE, MaxBad(Decimal(0)))


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("selct: [a]", "selct: unknown key. Did you mean `select`?"),
        ("streams: {a: {replicaton_key: b}}", "Did you mean `replication_key`?"),
        ("streams: {a: {checkpoint: {rows: 1}}}", "streams.a.checkpoint: unknown key"),
        ("contract: freeze-and-trm", "Did you mean `freeze-and-trim`?"),
        ("contract: {max_bad: 0.5}", "must be a count"),
        ("contract: {max_bad: 101%}", "must be a count"),
        ("contract: {max_bad: true}", "must be a count"),
        ("contract: {types: evolve, data_type: freeze}", "another spelling"),
        ("limits: {depth: 201}", "less than or equal to 200"),
        ("checkpoint: {rows: 0}", "greater than 0"),
        ("columns: {a: money}", "is not a type"),
        ("cast: no", "must be true or false"),
        ("keys: [a, a]", "twice"),
        ("destination: wherehouse", "Did you mean `warehouse`?"),
        ("catalog: ${FILE}", "takes no ${VAR}"),
        ("streams: {a: {route: {match: x}}}", "needs either `table` or `python`"),
        ("database: {url: x}", "cannot stand beside `tap`"),
        ("streams: {a: {replication_key: b, lookback: 5m}}", "incremental streams of a database"),
        ("streams: {a: {lookback: soon}}", "must be above zero"),
        ("files: {a: {path: a.csv}}", "files: cannot stand beside `tap`"),
        ("kafka: {brokers: b, topics: [t]}", "kafka: cannot stand beside `tap`"),
    ],
)
def test_bad_settings_are_refused_with_their_line(project, line, said):
    with pytest.raises(ConfigError, match=r"tapgate\.yaml:6: sources\.shop\.") as raised:
        source_with(project, line)
    assert said in str(raised.value)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("  shop:", "  my-shop:", ":4: sources.my-shop: .* as in my_shop"),
        ("sources:", "  lake: {url: x}\nsources:", ":5: sources.shop.destination: is required"),
        ("{command: tap-x}", "{package: x}", ":5: sources.shop.tap.command: is required"),
        ("tap-x", "tap-x, python: 3.12", ":5: sources.shop.tap.python: .* Add `package`"),
    ],
)
def test_bad_structure_is_refused(project, old, new, said):
    with pytest.raises(ConfigError, match=said):
        read_project(project.write("tapgate.yaml", START.replace(old, new)))


def test_a_python_version_keeps_its_last_zero(project):
    file = project.write("tapgate.yaml", START.replace("tap-x", "tap-x, package: x, python: 3.10"))
    assert read_project(file).source("shop").reader().python == "3.10"


def test_variables_are_read_when_a_run_starts(project, monkeypatch):
    source = source_with(project, "config: {a: ['${ONE}:${TWO}'], b: '$${ONE} $ONE'}")
    with pytest.raises(ConfigError, match=r":6: sources\.shop\.config\.a: the variable ONE is not set"):
        source.reader()
    project.write(".env", "ONE=from-file\nTWO=pa${ss}\n")
    monkeypatch.setenv("ONE", "exported")
    tap = source.reader()
    assert tap.config == {"a": ["exported:pa${ss}"], "b": "${ONE} $ONE"}
    assert tap.secrets == ("exported", "pa${ss}")


def test_the_project_is_found_from_below(project, monkeypatch):
    project.configure()
    (project.path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(project.path / "a" / "b")
    assert find_project().file == project.file


def test_the_cached_catalog_goes_stale_with_the_config_only(project):
    def source(**settings):
        project.configure(**settings)
        return read_project(project.file).source("shop")

    project.script({"orders": stream()})
    assert source().known_catalog() is None
    source().discover(Observer())
    assert list(source(contract="freeze").known_catalog().streams) == ["orders"]
    assert source(config={"a": 1}).known_catalog() is None
    assert source(config={"a": "${UNSET}"}).known_catalog(allow_stale=True) is not None
    source().catalog_file.write_text("cut\n{")
    assert source().known_catalog(allow_stale=True) is None
