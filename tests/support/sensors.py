"""Evaluates a project's sensors as the daemon would, on a clock that the test sets."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dagster as dg

from tapgate.assets import load_definitions
from tapgate.pipeline.stored import set_state
from tapgate.project.project import read_project


class Daemon:
    def __init__(self, project, instance):
        self.project, self.instance = project, instance
        self.assets, self.translation = [], None
        self.cursors = {}
        self.ahead = 0  # seconds that the sensors' clock is ahead

    def now(self):
        return time.time() + self.ahead

    def definitions(self):
        ours = load_definitions(self.project.path, translation=self.translation)
        return dg.Definitions.merge(ours, dg.Definitions(self.assets))

    def tick(self, name, later=0):
        self.ahead += later
        definitions = self.definitions()
        context = dg.build_sensor_context(self.instance, self.cursors.get(name), definitions=definitions)
        result = definitions.resolve_sensor_def(name).evaluate_tick(context)
        self.cursors[name] = result.cursor
        return result

    def schedule(self):
        schedule = self.definitions().resolve_schedule_def("shop_schedule")
        # Left to the garbage collector, it would make a closed instance Dagster's current one in some later test.
        with dg.build_schedule_context(self.instance) as context:
            return schedule.evaluate_tick(context)

    def run(self, job, config=None, **options):
        job = self.definitions().resolve_job_def(job)
        return job.execute_in_process(config, instance=self.instance, raise_on_error=False, **options)

    def discover(self, accept=False):
        """The result of `schema_drift`."""
        result = self.run("shop_discover", {"ops": {"shop_catalog": {"config": {"accept": accept}}}})
        assert result.success
        (check,) = result.get_asset_check_evaluations()
        return check


@contextmanager
def slack():
    """A webhook on loopback, which keeps the messages that it answers with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if server.status == 200:
                server.messages.append(message)
            self.answer(server.status)

        def do_GET(self):
            self.answer(200)

        def answer(self, status):
            self.send_response(status)
            self.send_header("Location", "/moved")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.messages = 200, []
        server.url = f"http://127.0.0.1:{server.server_port}/services/not-for-logs"
        server.texts = lambda: [message["text"] for message in server.messages]
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def store(project, state):
    source = read_project(project.file).source("shop")
    set_state(source.store.open(source.dataset), "shop", json.dumps(state))


def at(value):
    return {"replication_key": "updated", "replication_key_value": value}


def observed(tick):
    return [(each.asset_key.to_user_string(), each.metadata["status"].value) for each in tick.asset_events]
