"""A schema registry with Confluent's API. A schema is asked for by its id, and never as the latest of a subject."""

import base64
import http.client
import re
import ssl
import time
import urllib.error
import urllib.request
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit
from uuid import UUID

from tapgate.core.errors import ConfigError, SourceError
from tapgate.schema.jsonschema.nodes import SchemaError
from tapgate.schema.values import parse_json
from tapgate.sources.kafka.config import RegistryConfig

PAUSES = (0.5, 1.0, 2.0, 4.0)

# A 404 without one of these comes from a proxy or a wrong URL, and says nothing about the message.
_NO_SUBJECT_VERSION_OR_SCHEMA = (40401, 40402, 40403)
_MOST_LEVELS = 50
_CONTEXT = re.compile(r":\.[^:]*:")  # how a subject outside the default context starts


class Registered(NamedTuple):
    language: str  # AVRO, JSON or PROTOBUF
    text: str
    references: dict[str, "Registered"]
    id: int


class Registry:
    """Raises `SourceError` where it cannot tell whether the registry has a schema."""

    def __init__(self, config: RegistryConfig, where: str, timeout_seconds: float) -> None:
        self._where, self._timeout = where, timeout_seconds
        self._answers: dict[str, dict[str, Any] | None] = {}
        try:
            url = urlsplit(config.url.strip())
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError
        except ValueError:
            raise ConfigError(f"{where}: its `url` must be an address such as https://host:8081. Correct it.") from None
        self._url = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
        user, password = config.user or unquote(url.username or ""), config.password or unquote(url.password or "")
        basic = f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}" if user else None
        self._login = f"Bearer {config.token.strip()}" if config.token else basic
        self._tls = self._tls_context(config) if url.scheme == "https" else None

    def schema(self, id: int | UUID, subject: str) -> Registered | None:
        """None for an id that the registry lacks. Raises `SchemaError` where it lacks one that this refers to.

        An id means another schema in each context, and the subject tells the registry which. A schema that is
        registered under its record's name has no such subject.
        """
        if isinstance(id, UUID):
            answer = self._get(f"/schemas/guids/{id}")
            return self._registered(answer, 0) if answer else None
        answer = self._get(f"/schemas/ids/{id}?subject={quote(subject, safe='')}") or self._get(f"/schemas/ids/{id}")
        return self._registered(answer | {"id": id}, 0) if answer else None

    def _registered(self, answer: dict[str, Any], level: int) -> Registered:
        if level > _MOST_LEVELS:
            raise SchemaError("its references go round in a circle")
        references = {}
        for each in answer.get("references") or ():
            subject, version = each["subject"], each["version"]
            if (context := _CONTEXT.match(answer.get("subject") or "")) and not _CONTEXT.match(subject):
                subject = context[0] + subject
            # Messages outlive the soft deletion of their schemas.
            found = self._get(f"/subjects/{quote(subject, safe='')}/versions/{version}?deleted=true")
            if found is None:
                raise SchemaError(f"it refers to version {version} of {subject}, which the registry lacks")
            references[each["name"]] = self._registered(found, level + 1)
        return Registered(answer.get("schemaType") or "AVRO", answer["schema"], references, answer.get("id") or 0)

    def _get(self, path: str) -> dict[str, Any] | None:
        if path not in self._answers:
            self._answers[path] = self._answer(path)
        return self._answers[path]

    def _answer(self, path: str) -> dict[str, Any] | None:
        for pause in (*PAUSES, None):
            try:
                status, body = self._request(path)
            except (OSError, ValueError, http.client.HTTPException) as error:
                reason = getattr(error, "reason", error)
                # The text of any other error may quote the login.
                cause = f"cannot be reached ({reason if isinstance(reason, OSError) else type(reason).__name__})"
            else:
                if status == 200 and isinstance(body.get("schema"), str):
                    return body
                if status == 404 and body.get("error_code") in _NO_SUBJECT_VERSION_OR_SCHEMA:
                    return None
                if status in (401, 403):
                    raise self._failure(f"refused the login ({status})", "Check `user` and `password`, or `token`")
                cause = f"answered {path} with status {status} and no schema"
                if status < 500 and status not in (408, 429):
                    break
            if pause is not None:
                time.sleep(pause)
        raise self._failure(cause, "Check its `url` and that it is up, then try again")

    def _request(self, path: str) -> tuple[int, dict[str, Any]]:
        accepted = "application/vnd.schemaregistry.v1+json, application/json"
        request = urllib.request.Request(self._url + path, headers={"Accept": accepted})
        if self._login:
            request.add_unredirected_header("Authorization", self._login)
        try:
            response = urllib.request.urlopen(request, timeout=self._timeout, context=self._tls)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            data = response.read()
        try:
            body = parse_json(data.decode())
        except ValueError:
            body = None
        return response.status, body if isinstance(body, dict) else {}

    def _tls_context(self, config: RegistryConfig) -> ssl.SSLContext:
        key = "ca_file"
        try:
            context = ssl.create_default_context(cafile=config.ca_file)
            key = "certificate_file"
            if config.certificate_file:
                context.load_cert_chain(config.certificate_file, password="")  # without one, OpenSSL would prompt
        except OSError as error:
            raise ConfigError(f"{self._where}: its `{key}` cannot be used ({error}). Name a PEM file.") from None
        return context

    def _failure(self, cause: str, next_step: str) -> SourceError:
        return SourceError(f"{self._where}: the schema registry at {self._url} {cause}. {next_step}.")
