import shutil

import psycopg

from end_to_end.dagster_ui import outcome, ui
from support.harness import REPOSITORY

SHOP = """
create table customers (id integer primary key, name text not null, password text);
create table orders (id bigint primary key, total numeric(12, 2), note text, updated_at timestamptz not null);
create table audit_log (entry text);
insert into customers values (1, 'Inês', 'swordfish'), (2, 'O''Brien', 'swordfish');
insert into orders
select n, n * 1.01, case when n % 2 = 0 then 'even' end, '2025-01-01Z'::timestamptz + n * interval '1 minute'
from generate_series(1, 1000) as n;
"""
CHANGES = """
update orders set total = 0.10, updated_at = '2025-02-01Z' where id = 7;
insert into orders values (9223372036854775807, 9999999999.99, '😀', '2025-02-02 00:00:00.000001Z');
delete from customers where id = 2;
"""
ORDERS = "select id, total, note, updated_at from {} order by id"


def records_read(report):
    return {words[0]: words[1] for words in map(str.split, report.splitlines()) if words[-1:] == ["s"]}


def sync_from_the_browser(project, db, page):
    db.execute("update orders set note = 'from the UI', updated_at = '2025-03-01Z' where id = 8")
    with ui(project) as url:
        page.goto(f"{url}/asset-groups")
        page.get_by_text("public_orders").first.wait_for()
        page.get_by_text("Materialize all").click()
        page.get_by_text("Launched run").wait_for()
        assert outcome(url) == "SUCCESS"
        page.goto(f"{url}/assets/shop/public_orders?view=checks&checkDetail=row_counts")
        page.get_by_text("2 read = 2 written + 0 superseded + 0 kept aside.").first.wait_for()
    assert project.rows(ORDERS.format("shop.public_orders")) == db.execute(ORDERS.format("orders")).fetchall()


def test_a_real_tap_copies_postgres_and_then_moves_only_what_changed(project, postgres, page):
    shutil.copy(REPOSITORY / "examples" / "postgres" / "tapgate.yaml", project.path)
    project.write("tapgate.yaml", project.file.read_text().replace("schedule:", "# schedule:"))
    project.write(".env", f"SHOP_URL={postgres}")
    with psycopg.connect(postgres, autocommit=True) as db:
        db.execute(SHOP)
        assert records_read(project.run("sync").stdout) == {"public-customers": "2", "public-orders": "1,000"}
        assert project.rows(ORDERS.format("shop.public_orders")) == db.execute(ORDERS.format("orders")).fetchall()

        db.execute(CHANGES)
        # The tap also repeats the row at its bookmark.
        assert records_read(project.run("sync").stdout) == {"public-customers": "1", "public-orders": "3"}
        assert project.rows(ORDERS.format("shop.public_orders")) == db.execute(ORDERS.format("orders")).fetchall()

        sync_from_the_browser(project, db, page)

    assert project.rows("select columns('^[a-z]') from shop.public_customers") == [(1, "Inês")]
    recorded = b"".join(path.read_bytes() for path in (project.path / "dagster_home").rglob("*") if path.is_file())
    assert b"record_count" in recorded
    assert b"not-for-logs" not in recorded
