"""A stand-in for a schema registry: the documented REST calls that serializers and readers make."""

from __future__ import annotations

import base64
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote, urlsplit

from cluster.processes import HOST


class Registry:
    """Starts when it is made. `outage` is a status to answer with, and `login` a USER:PASSWORD to demand."""

    def __init__(self) -> None:
        self.requests: list[str] = []
        self.outage: int | None = None
        self.login: str | None = None
        self.schemas: list[dict[str, Any]] = []
        self.subjects: dict[str, list[dict[str, Any]]] = {}
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self) -> None:
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                status, found = registry._answer(self.path, self.headers["Authorization"], body)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(found).encode())

            do_GET = do_POST = answer

            def log_message(self, *_: Any) -> None:
                registry.requests.append(self.path)

        self._server = ThreadingHTTPServer((HOST, 0), Handler)
        self.url = f"http://{HOST}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, target: str, authorization: str | None, body: bytes) -> tuple[int, Any]:
        if self.outage:
            return _error(self.outage, "It is out of order")
        if self.login and authorization != f"Basic {base64.b64encode(self.login.encode()).decode()}":
            return _error(401, "Unauthorized")
        url = urlsplit(target)
        match [unquote(step) for step in url.path.split("/")[1:]]:
            case ["subjects", subject, *_] if body:
                return 200, self._register(subject, json.loads(body))
            case ["subjects", subject, *_] if subject not in self.subjects:
                return _error(40401, "Subject not found")
            case ["subjects", subject, "versions"]:
                return 200, [own["version"] for own in self.subjects[subject]]
            case ["subjects", subject, "versions", version]:
                found = self.subjects[subject][int(version) - 1]
            case ["schemas", "ids" | "guids", name]:
                if not (known := [own for own in self.schemas if name in (str(own["id"]), own["guid"])]):
                    return _error(40403, "Schema not found")
                found = known[0]
            case _:
                return _error(404, "HTTP 404 Not Found")
        if found.get("schemaType") == "PROTOBUF" and "format=serialized" not in url.query:
            found = found | {"schema": 'syntax = "proto3";'}  # a registry gives the source by default
        return 200, found

    def _register(self, subject: str, given: dict[str, Any]) -> dict[str, Any]:
        guid = str(uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(given, sort_keys=True)))
        if guid not in [own["guid"] for own in self.schemas]:
            self.schemas.append(given | {"id": len(self.schemas) + 1, "guid": guid})
            if given.get("schemaType") == "AVRO":  # which a registry leaves unsaid
                del self.schemas[-1]["schemaType"]
        schema = next(own for own in self.schemas if own["guid"] == guid)
        versions = self.subjects.setdefault(subject, [])
        if guid not in [own["guid"] for own in versions]:
            versions.append(schema | {"subject": subject, "version": len(versions) + 1})
        return next(own for own in versions if own["guid"] == guid)


def _error(code: int, message: str) -> tuple[int, Any]:
    return int(str(code)[:3]), {"error_code": code, "message": message}
