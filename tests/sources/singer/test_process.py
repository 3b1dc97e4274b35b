import errno
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

from tapgate.core.errors import ConfigError, SourceError, TapgateError
from tapgate.core.report import Observer
from tapgate.sources.singer import Tap

PRELUDE = """
import json, os, signal, subprocess, sys, time
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
def say(value):
    print(json.dumps(value), flush=True)
def sleeper(**how):
    return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], **how).pid
"""
FAMILY = """
detached = [sleeper(start_new_session=True)] if sys.platform == "linux" else []
say({"pids": [os.getpid(), sleeper(), *detached], "config": options["--config"]})
"""


class Log(Observer):
    def __init__(self):
        self.infos, self.warnings = [], []

    def info(self, message):
        self.infos.append(message)

    def warning(self, message):
        self.warnings.append(message)


@pytest.fixture
def make_tap(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def make(body, config=None, **settings):
        (tmp_path / "tap.py").write_text(PRELUDE + textwrap.dedent(body))
        return Tap(f"{shlex.quote(sys.executable)} tap.py", config or {}, tmp_path, tmp_path / ".tapgate", **settings)

    return make


def output(tap, catalog=None, state=None, observer=None):
    with tap.run(catalog, state, observer or Observer()) as run:
        return b"".join(run.blocks())


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize("flag", ["catalog", "properties", "none"])
def test_files_are_private_and_gone_afterwards(make_tap, tmp_path, flag):
    body = """
    mode = lambda path: oct(os.stat(path).st_mode)[-3:]
    say({flag: [open(path).read(), mode(path), mode(os.path.dirname(path))] for flag, path in options.items()})
    """
    seen = json.loads(output(make_tap(body, {"password": "hunter22"}, catalog_flag=flag), "CATALOG", "STATE"))
    texts = {"--config": '{"password":"hunter22"}', "--state": "STATE"}
    if flag != "none":
        texts[f"--{flag}"] = "CATALOG"
    assert seen == {option: [text, "600", "700"] for option, text in texts.items()}
    assert not list(tmp_path.glob("tapgate-*"))


def test_discover(make_tap):
    tap = make_tap('say({"streams": [{"stream": sys.argv[-1]}]})')
    assert list(tap.discover(Observer()).streams) == ["--discover"]
    with pytest.raises(SourceError, match="--discover`: line 1"):
        make_tap("print('Starting')").discover(Observer())


def test_all_output_comes_before_the_failure_which_is_redacted(make_tap):
    body = """
    sys.stdout.write("x" * 3_000_000)
    print("CRITICAL login failed:", open(options["--config"]).read(), file=sys.stderr)
    sys.exit(7)
    """
    log, blocks = Log(), []
    with make_tap(body, {"password": "hunter22"}).run(None, None, log) as run, pytest.raises(SourceError) as error:
        for block in run.blocks():
            blocks.append(block)
    assert sum(map(len, blocks)) == 3_000_000
    assert max(map(len, blocks)) <= 128 * 1024
    assert log.warnings == ['CRITICAL login failed: {"password":"***"}']
    assert "exit code 7" in str(error.value) and log.warnings[0] in str(error.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by signal 9"),
        ("import argparse; p = argparse.ArgumentParser(); p.add_argument('--config'); p.parse_args()", "catalog_flag"),
    ],
)
def test_failures_name_their_cause(make_tap, body, message):
    with pytest.raises(SourceError, match=message):
        output(make_tap(body), "{}")


@pytest.mark.parametrize("body", ["while True: print('retrying', file=sys.stderr); time.sleep(0.05)", "os.close(1)"])
def test_a_tap_that_only_logs_or_has_closed_stdout_stalls(make_tap, body):
    with pytest.raises(SourceError, match=r"(?s)stalled.*stall_seconds"):
        output(make_tap(f"{body}\ntime.sleep(60)", stall_seconds=0.4))


def test_a_slow_commit_is_no_stall_and_the_tap_sees_the_acknowledgement(make_tap):
    body = """
    say("first")
    while open(options["--state"]).read() != "new":
        time.sleep(0.01)
    say("second")
    """
    with make_tap(body, stall_seconds=2).run(None, "old", Observer()) as run:
        blocks = run.blocks()
        first = next(blocks)
        time.sleep(2.1)
        run.acknowledge("new")
        assert first + b"".join(blocks) == b'"first"\n"second"\n'


def test_children_that_hold_the_pipes_do_not_hang_the_run(make_tap):
    assert not any(map(is_running, json.loads(output(make_tap(FAMILY)))["pids"]))


def test_an_interrupt_ends_even_a_tap_that_ignores_sigterm(make_tap):
    tap = make_tap(f"signal.signal(signal.SIGTERM, signal.SIG_IGN)\n{FAMILY}time.sleep(60)")
    with pytest.raises(KeyboardInterrupt), tap.run(None, None, Observer()) as run:
        pids = json.loads(next(run.blocks()))["pids"]
        assert all(map(is_running, pids))
        raise KeyboardInterrupt
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_our_own_death(make_tap, tmp_path, number):
    tap = make_tap(f"{FAMILY}time.sleep(60)")
    script = f"""
import os, pathlib, signal
from tapgate.core.report import Observer
from tapgate.sources.singer import Tap
signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a test run in the background may pass it on as ignored
with Tap({tap.command!r}, {{}}, pathlib.Path(), pathlib.Path()).run(None, None, Observer()) as run:
    for block in run.blocks():
        os.write(1, block)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as host:
        seen = json.loads(host.stdout.readline())
        host.send_signal(number)
    assert host.returncode == -number
    assert eventually(lambda: not any(map(is_running, seen["pids"])))
    assert not Path(seen["config"]).exists()


def test_an_abandoned_folder_is_removed_and_one_in_use_is_not(make_tap, tmp_path):
    abandoned = tmp_path / "tapgate-private-old"
    abandoned.mkdir()
    (abandoned / "config.json").write_text("{}")
    (tmp_path / "tapgate-private-empty").mkdir()
    with make_tap("say(options['--config']); time.sleep(60)").run(None, None, Observer()) as run:
        in_use = Path(json.loads(next(filter(None, run.blocks()))))
        output(make_tap(""))
        assert in_use.exists()
    assert not list(tmp_path.glob("tapgate-*"))


def test_secrets_go_with_the_tap_so_that_a_kill_in_the_last_commit_leaves_none(make_tap):
    with make_tap("say(options['--config'])").run(None, None, Observer()) as run:
        assert not Path(json.loads(b"".join(run.blocks()))).exists()
        run.acknowledge("unread")


def test_secrets_are_not_written_before_there_is_a_warden_to_remove_them(make_tap, tmp_path, monkeypatch):
    start, seen = subprocess.Popen, []

    def look_and_start(*arguments, **options):
        seen.append(list(tmp_path.glob("tapgate-private-*/*")))
        return start(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", look_and_start)
    assert output(make_tap("say(json.load(open(options['--config'])))", {"a": 1})) == b'{"a": 1}\n'
    assert seen == [[]]


def test_a_full_temporary_disk_stops_a_start_and_not_a_run(make_tap, tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tap, log = make_tap("time.sleep(60)"), Log()
    with tap.run(None, "old", log) as run:
        monkeypatch.setattr(Path, "replace", no_space)
        run.acknowledge("new")
        assert sorted(path.read_text() for path in tmp_path.glob("tapgate-private-*/*")) == ["old", "{}"]
    assert "The load is stored" in log.warnings[0]
    with pytest.raises(TapgateError, match=r"No space left on device.*TMPDIR"):
        output(tap)
    assert not list(tmp_path.glob("tapgate-*"))


def test_a_flood_is_capped_and_counted_and_keeps_its_warning(make_tap):
    body = """
    sys.stderr.write("y" * 1990 + "hunter22hunter22" + "y" * 5_000_000 + "\\n")
    sys.stderr.write("INFO chatter\\n" * 500_000 + "WARNING disk is full\\n")
    """
    log = Log()
    output(make_tap(body, {"token": "hunter22hunter22"}), observer=log)
    lines = "\n".join(log.infos).splitlines()
    left_out = sum(int(line[1:].split()[0].replace(",", "")) for line in lines if "left out" in line)
    assert lines[0] == "y" * 1990 + "***yyyyyyy… (cut)"
    assert lines.count("INFO chatter") + left_out == 500_000
    assert left_out > 400_000
    assert log.warnings == ["WARNING disk is full"]


def test_metrics_are_logged_in_words(make_tap):
    lines = [
        'INFO METRIC: {"type": "counter", "metric": "record_count", "value": 12000, "tags": {"endpoint": "users"}}',
        '{"level": "info", "metric_info": {"type": "timer", "metric": "sync_duration", "value": 1.23456}}',
        "INFO METRIC: not JSON",
    ]
    log = Log()
    output(make_tap(f"print(*{lines!r}, sep='\\n', file=sys.stderr)"), observer=log)
    expected = ["Metric record_count: 12,000 (endpoint=users)", "Metric sync_duration: 1.235 s", lines[2]]
    assert "\n".join(log.infos).splitlines() == expected


def test_a_command_in_the_project_folder(tmp_path):
    tap = Tap("./my-tap 'two words'", {}, tmp_path, tmp_path)
    with pytest.raises(ConfigError, match="not on PATH"):
        output(tap)
    script = tmp_path / "my-tap"
    script.write_text('#!/bin/sh\necho "$1"')
    with pytest.raises(ConfigError, match="not executable"):
        output(tap)
    script.chmod(0o755)
    assert output(tap) == b"two words\n"
    script.write_text("#!/no/such/interpreter\n")
    with pytest.raises(SourceError, match="could not be started"):
        output(tap)
