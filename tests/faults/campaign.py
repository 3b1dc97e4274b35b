"""Strikes seeded faults and checks the recovery from each. `make faults` runs this file."""

import argparse
import signal
import sys
import tempfile
import traceback
from collections import Counter
from itertools import count, cycle, islice
from pathlib import Path
from random import Random

from faults import strikes
from faults.disk import CannotMount
from faults.launcher import launcher
from faults.trial import Missed, Trial
from faults.warehouses import DuckDB, Postgres
from support.servers.postgres import postgres_server

CASES = [(kind, destination) for kind, destinations in strikes.KINDS.items() for destination in destinations]
# Their outcome hangs most on the moment, so the long campaign has more of them.
_TIMELY = (strikes.kill_the_run, strikes.kill_the_database, strikes.drop_the_connection)
_MOST_MISSES = 40
_CLI_SHARE = 0.1


def strike(kind, launcher, server, seed, through_cli=False):
    """One fault that counts, on Postgres if there is a server. Gives the phase it struck in, and the misses before."""
    for misses in range(_MOST_MISSES):
        with tempfile.TemporaryDirectory() as name:
            folder, rng = Path(name).resolve(), Random(f"{kind.__name__} {bool(server)} {seed} {misses}")
            warehouse = Postgres(server) if server else DuckDB(folder)
            with Trial(launcher, warehouse, folder, rng, through_cli) as trial:
                try:
                    kind(trial)
                except Missed:
                    continue
                trial.check_recovery()
                return trial.phase, misses
    raise AssertionError(f"{kind.__name__} missed {_MOST_MISSES} runs in a row")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=216)
    parser.add_argument("--seed", type=int, default=0, help="of the first fault; the next has the next")
    parser.add_argument("--kind", choices=[kind.__name__ for kind in strikes.KINDS])
    parser.add_argument("--destination", choices=["DuckDB", "Postgres"])
    parser.add_argument("--cli", type=float, default=_CLI_SHARE, help="the share that goes through `tapgate sync`")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server and the mounts go too
    cases = [
        (kind, destination)
        for kind, destination in CASES + 2 * [case for case in CASES if case[0] in _TIMELY]
        if options.kind in (None, kind.__name__) and options.destination in (None, destination)
    ]
    passed, phases, totals = Counter(), Counter(), Counter()
    with launcher() as runs, postgres_server() as server:
        for seed, (kind, destination) in zip(count(options.seed), islice(cycle(cases), options.faults)):
            through_cli = Random(seed).random() < options.cli
            try:
                phase, misses = strike(kind, runs, server if destination == "Postgres" else None, seed, through_cli)
            except CannotMount as error:
                totals[f"left out, as {error}"] += 1
            except AssertionError:
                totals["FAILED"] += 1
                again = f"--faults 1 --kind {kind.__name__} --destination {destination} --seed {seed}"
                print(f"\nFAILED: make faults FAULTS='{again} --cli {through_cli:d}'\n{traceback.format_exc()}")
            else:
                passed[kind, destination] += 1
                phases[phase or "not known"] += 1
                totals.update({"passed": 1, "of those through `tapgate sync`": through_cli, "misses": misses})
                print(".", end="", flush=True)
    _print_counts(passed, phases, totals)
    return totals["FAILED"] > 0


def _print_counts(passed, phases, totals):
    print(f"\n\n{'fault':30}{'DuckDB':>9}{'Postgres':>9}")
    for kind in strikes.KINDS:
        print(f"{kind.__name__:30}{passed[kind, 'DuckDB'] or '-':>9}{passed[kind, 'Postgres'] or '-':>9}")
    print("\nstruck in:", ", ".join(f"{phase} {number}" for phase, number in phases.most_common()))
    for name, number in {"FAILED": 0, **totals}.items():
        print(f"{name}: {number}")


if __name__ == "__main__":
    sys.exit(main())
