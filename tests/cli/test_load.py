import contextlib
import json
import os
import pty
import signal
import subprocess

import pytest

from support.harness import ID_AND_AMOUNT

LOAD = ("load", "--to", "duckdb:///warehouse.duckdb", "--dataset", "raw")


def messages(*amounts, stream="orders"):
    schema = {"type": "SCHEMA", "stream": stream, "key_properties": ["id"], "schema": {"properties": ID_AND_AMOUNT}}
    records = [{"type": "RECORD", "stream": stream, "record": {"id": n, "amount": a}} for n, a in enumerate(amounts)]
    return "".join(f"{json.dumps(message)}\n" for message in (schema, *records, {"type": "STATE", "value": {"at": 1}}))


def test_stdout_holds_only_state_and_stderr_the_report(project):
    done = project.run(*LOAD, stdin=messages(5, -1))
    assert project.amounts("raw.orders") == [5, -1]
    assert [json.loads(line) for line in done.stdout.splitlines()] == [{"at": 1}]
    assert "orders amount rules: minimum 1" in " ".join(done.stderr.split())


def test_start_up_imports_nothing_slow(project):
    done = project.run(*LOAD, stdin=messages(5), PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "duckdb" in imported
    assert not imported & {"dagster", "rich", "pydantic", "yaml"}


def test_target_takes_everything_from_its_config(project):
    project.write("c.yaml", "to: duckdb:///${NAME}.duckdb\ndataset: raw\nsource: till\ncontract: freeze-and-discard")
    project.run("--config", "c.yaml", program="target-tapgate", stdin=messages(5, "x"), NAME="warehouse")
    assert project.amounts("raw.orders") == [5]
    assert project.rows("select source, field from raw._tapgate_bad_records") == [("till", "amount")]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("load", "--dataset", "raw"), "No destination"),
        (("load", "--to", "duckdb:///w.duckdb"), "No dataset"),
        (("load", "--to", "oracle://me:hunter2@db", "--dataset", "raw"), "duckdb"),
        ((*LOAD, "--config", "absent.json"), "absent.json: cannot be read"),
    ],
)
def test_wrong_usage_exits_2(project, words, said):
    stderr = project.run(*words, exit=2).stderr
    assert said in stderr
    assert "hunter2" not in stderr


def test_names_cannot_drive_the_terminal(project):
    stderr = project.run(*LOAD, stdin=messages(-1, stream="a\x1b[2J[bold]")).stderr
    assert "\x1b" not in stderr
    assert r"a\x1b[2J[bold]" in stderr


def test_a_terminal_shows_progress_and_state_still_reaches_stdout(project):
    ours, theirs = pty.openpty()
    with project.started(*LOAD, stdin=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        while b"Loading" not in shown:
            shown += os.read(ours, 4096)
        process.stdin.write(messages(5))
        process.stdin.close()
        with contextlib.suppress(OSError):  # how Linux says that the terminal's other end has closed
            while more := os.read(ours, 4096):
                shown += more
        stdout = process.stdout.read()
    os.close(ours)
    assert json.loads(stdout) == {"at": 1}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_cleanly_and_keeps_what_was_acknowledged(project, number):
    project.write("c.json", '{"checkpoint": {"rows": 1}}')
    with project.started(*LOAD, "--config", "c.json", stdin=subprocess.PIPE) as process:
        process.stdin.write(messages(5))
        process.stdin.flush()
        assert json.loads(process.stdout.readline()) == {"at": 1}
        process.send_signal(number)
        assert process.wait() == 130
        assert "Traceback" not in process.stderr.read()
    assert project.amounts("raw.orders") == [5]


def test_complete_vouches_for_input_that_no_state_closes(project):
    project.write("c.json", '{"write": "replace"}')
    project.run(*LOAD, "--config", "c.json", stdin=messages(5, 6))
    project.run(*LOAD, "--config", "c.json", "--complete", stdin="".join(messages(7).splitlines(keepends=True)[:-1]))
    assert project.amounts("raw.orders") == [7]
