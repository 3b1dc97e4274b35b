"""Starts `tapgate ui`, and asks it what a browser would."""

import json
import urllib.request
from contextlib import contextmanager

from support.harness import free_port, wait_until


@contextmanager
def ui(project):
    port, log = free_port(), project.path / "ui.log"
    with log.open("w") as file, project.started("ui", "--port", str(port), stdout=file, stderr=file) as process:
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: url in log.read_text() or process.poll() is not None, "the UI is up")
        yield url
    assert process.returncode == 0


def ask(url, query):
    request = urllib.request.Request(f"{url}/graphql", json.dumps({"query": query}).encode())
    request.add_header("Content-Type", "application/json")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["data"]


def materializable(url):
    nodes = ask(url, "{ assetNodes { isMaterializable assetKey { path } } }")["assetNodes"]
    return {"/".join(node["assetKey"]["path"]) for node in nodes if node["isMaterializable"]}


def launch(url, *assets):
    keys = ", ".join(f"{{path: {json.dumps(asset.split('/'))}}}" for asset in assets)
    job = 'repositoryLocationName: "tapgate", repositoryName: "__repository__", jobName: "__ASSET_JOB"'
    parameters = f"{{selector: {{{job}, assetSelection: [{keys}]}}}}"
    launched = ask(
        url, f"mutation {{ launchRun(executionParams: {parameters}) {{ ... on LaunchRunSuccess {{ run {{ id }} }} }} }}"
    )
    return launched["launchRun"]["run"]["id"]


def launch_job(url, name, config):
    job = f'repositoryLocationName: "tapgate", repositoryName: "__repository__", jobName: "{name}"'
    parameters = f"{{selector: {{{job}}}, runConfigData: {json.dumps(json.dumps(config))}}}"
    launched = ask(url, f"mutation {{ launchRun(executionParams: {parameters}) {{ __typename }} }}")
    assert launched["launchRun"]["__typename"] == "LaunchRunSuccess"


def outcome(url):
    """The status that the newest run ends with, but for the discoveries that sensors request."""

    def ended():
        every = ask(url, "{ runsOrError { ... on Runs { results { status jobName } } } }")["runsOrError"]["results"]
        runs = [run for run in every if not run["jobName"].endswith("_discover")][:1]
        return next((run["status"] for run in runs if run["status"] in ("SUCCESS", "FAILURE", "CANCELED")), None)

    return wait_until(ended, "the run ends")
