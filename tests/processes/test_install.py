import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tapgate.core.errors import ConfigError, SourceError
from tapgate.core.report import Observer
from tapgate.sources.singer import Tap

MODULE = """
import importlib.util, json, os
def main():
    sees = {"tapgate": bool(importlib.util.find_spec("tapgate")), "path": os.environ.get("PYTHONPATH")}
    print(json.dumps({"streams": [{"stream": "VERSION", "sees": sees}]}))
"""


class Installs(Observer):
    def __init__(self):
        self.count = 0

    def info(self, message):
        self.count += message.startswith("Installing")


def write_wheel(folder, version):
    name, info = f"tap_tiny-{version}-py3-none-any.whl", f"tap_tiny-{version}.dist-info"
    with zipfile.ZipFile(folder / name, "w") as wheel:
        wheel.writestr("tap_tiny.py", MODULE.replace("VERSION", version))
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: tap-tiny\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\ntap-tiny = tap_tiny:main\n")
        wheel.writestr(f"{info}/RECORD", "")
    return f"./{name}"


@pytest.fixture
def tap(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    folder = tmp_path / "my project"
    folder.mkdir()
    return Tap("tap-tiny", {}, folder, folder / ".tapgate", package=write_wheel(folder, "1"))


def test_installed_once_apart_from_us_and_again_when_the_package_changes(tap, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tap.folder))
    installs = Installs()
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(tap.discover, [installs, installs])
    assert installs.count == 1
    assert first == second
    assert json.loads(first.to_json())["streams"] == [{"stream": "1", "sees": {"tapgate": False, "path": None}}]
    assert list(replace(tap, package=write_wheel(tap.folder, "2")).discover(installs).streams) == ["2"]
    with pytest.raises(ConfigError, match=r"no command `tap-tine`.*: tap-tiny\."):
        replace(tap, command="tap-tine").discover(installs)


def test_an_install_that_ended_half_way_is_done_again(tap):
    (tap.folder / tap.package).write_text("half a download")
    with pytest.raises(SourceError, match=r"(?s)Cannot install.*tap\.package"):
        tap.discover(Observer())
    write_wheel(tap.folder, "1")
    assert list(tap.discover(Observer()).streams) == ["1"]


def test_a_python_that_is_not_there(tap):
    with pytest.raises(SourceError, match=r"(?s)3\.99.*tap\.python"):
        replace(tap, python="3.99").discover(Observer())


def test_credentials_in_the_package_are_not_shown(tap):
    with pytest.raises(SourceError, match="Cannot install") as error:  # uv is offline, so nothing is asked for
        replace(tap, package="tap-x @ https://ann:hunter22@packages.invalid/tap_x-1.tar.gz").discover(Observer())
    assert "hunter22" not in str(error.value)
