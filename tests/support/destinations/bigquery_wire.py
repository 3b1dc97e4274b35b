"""Sees the requests of the real client, and answers some of them in BigQuery's place."""

import io
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import requests
from requests.adapters import HTTPAdapter

UPLOAD = "POST /upload/"
COMMIT = r"POST \S+/jobs\?.*INSERT INTO \S+_tapgate_loads"


@dataclass
class Request:
    text: str  # method, path and body
    headers: dict
    body: bytes

    @property
    def json(self):
        """The body, or the first part of an upload."""
        text = self.body.decode(errors="replace")
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]

    @property
    def job_id(self):
        return self.json["jobReference"]["jobId"]

    @property
    def avro(self):
        return io.BytesIO(self.body[self.body.index(b"Obj\x01") : self.body.rindex(b"\r\n--")])


class Wire:
    def __init__(self):
        self._sent = []
        self._traps = []

    def sent(self, pattern):
        return [request for request in self._sent if re.match(pattern, request.text, re.DOTALL)]

    def trap(self, pattern, answer, times=1):
        """`answer` is given the request and a function that lets it through."""
        self._traps += [(pattern, answer)] * times

    @contextmanager
    def tapped(self):
        through = HTTPAdapter.send

        def send(adapter, prepared, **options):
            body = prepared.body.encode() if isinstance(prepared.body, str) else prepared.body or b""
            text = f"{prepared.method} {prepared.path_url} {body.decode(errors='replace')}"
            self._sent.append(request := Request(text, prepared.headers, body))
            trap = next((trap for trap in self._traps if re.match(trap[0], text, re.DOTALL)), None)
            if trap is None:
                return through(adapter, prepared, **options)
            self._traps.remove(trap)
            response = trap[1](request, lambda: through(adapter, prepared, **options))
            response.request = prepared
            return response

        with mock.patch.object(HTTPAdapter, "send", send):
            yield self


def answer(status, body):
    response = requests.Response()
    response.status_code, response.raw = status, io.BytesIO(json.dumps(body).encode())
    return response


def refused(status, reason, message):
    error = {"code": status, "message": message, "errors": [{"reason": reason, "message": message}]}
    return lambda *_: answer(status, {"error": error})


def job_in(**status):
    return lambda request, _: answer(200, request.json | {"status": status})


def failed(reason, message):
    return job_in(state="DONE", errorResult={"reason": reason, "message": message})


def lost_on_the_way_there(*_):
    raise requests.ConnectionError


def lost_on_the_way_back(_, through):
    through()
    raise requests.ConnectionError
