"""Time `tapgate verify` of a Postgres table beside its snapshot into DuckDB."""

import json
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from into_duckdb import DATABASE
from run_changes import NO_INPUT, Postgres, create_numbers, create_orders
from timing import TAPGATE, Measure, arguments, in_turns, print_table, timed


def main() -> None:
    args = arguments(__doc__, rows=2_000_000).parse_args()
    with ExitStack() as stack:
        db, folder = Postgres(stack), Path(stack.enter_context(tempfile.TemporaryDirectory()))
        create_numbers(db)
        create_orders(db, args.rows)
        db.settle()
        source = {"database": {"url": db.url}, "select": ["public-orders"]}
        project = {"destinations": {"bench": {"url": f"duckdb:///data/{DATABASE}"}}, "sources": {"db": source}}
        (folder / "tapgate.yaml").write_text(json.dumps(project))
        timed([TAPGATE, "discover"], NO_INPUT, folder)

        def snapshot() -> Measure:
            shutil.rmtree(folder / "data", ignore_errors=True)
            (folder / "data").mkdir()
            return timed([TAPGATE, "sync"], NO_INPUT, folder)

        # It exits with 0 only if the snapshot before it has stored the right rows.
        runs = {"snapshot": snapshot, "verify": lambda: timed([TAPGATE, "verify"], NO_INPUT, folder)}
        print_table(f"{args.rows:,} rows of 12 columns", in_turns(runs, args.repeats), args.repeats)


if __name__ == "__main__":
    main()
