"""A fake GCS server with one bucket. Implements the JSON API subset that the clients use."""

import contextlib
import email
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET_NAME = "runs"
_ROUTE = re.compile(rf".*/storage/v1/b/{BUCKET_NAME}(?P<objects>/o(?:/(?P<name>.*))?)?/?")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"content_length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def get_object_metadata(self, name):
        generation, data = self.server.objects[name]
        timestamps = dict.fromkeys(["updated", "timeCreated"], "2020-01-01T00:00:00.000Z")
        return {
            "bucket": BUCKET_NAME,
            "name": name,
            "size": str(len(data)),
            "generation": str(generation),
            "kind": "storage#object",
            **timestamps,
        }

    def dispatch_request(self):
        url, objects = urlsplit(self.path), self.server.objects
        route, query = _ROUTE.fullmatch(url.path), dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        not_found = 404, {"error": {"code": 404, "message": "Not Found"}}
        if not route:
            return self.send_reply(*not_found)
        if not route["objects"]:
            return self.send_reply(200, {"name": BUCKET_NAME, "kind": "storage#bucket"})
        name = unquote(route["name"] or "") or query.get("name")
        with self.server.lock:
            generation = str(objects.get(name, [0])[0])
            if query.get("ifGenerationMatch", generation) != generation:
                return self.send_reply(412)
            if self.command in ("POST", "PUT"):
                return self.upload_object(name, query, body)
            if not name:
                return self.list_objects(query)
            if name not in objects:
                return self.send_reply(*not_found)
            if self.command == "DELETE":
                del objects[name]
                return self.send_reply(204)
            if query.get("ifGenerationNotMatch") == generation:
                return self.send_reply(304)
            if query.get("alt") != "media":
                return self.send_reply(200, self.get_object_metadata(name))
            return self.download_object(objects[name][1], generation)

    do_GET = do_POST = do_PUT = do_DELETE = dispatch_request

    def download_object(self, data, generation):
        if not (range_match := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("range", ""))):
            return self.send_reply(200, data, x_goog_generation=generation)
        start = int(range_match[1]) if range_match[1] else max(len(data) - int(range_match[2]), 0)
        content = data[
            start : int(range_match[2]) + 1 if range_match[1] and range_match[2] else None
        ]
        content_range = f"bytes {start}-{start + len(content) - 1}/{len(data)}"
        return self.send_reply(
            206, content, x_goog_generation=generation, content_range=content_range
        )

    def upload_object(self, name, query, body):
        upload_type = query.get("uploadType")
        if upload_type == "resumable":
            name = name or json.loads(body)["name"]
            upload_url = (
                f"http://{self.headers['host']}/upload/storage/v1/b/{BUCKET_NAME}/o?name={name}"
            )
            return self.send_reply(200, {}, location=upload_url)
        if upload_type == "multipart":
            head = f"content-type: {self.headers['content-type']}\n\n".encode()
            metadata, content = email.message_from_bytes(head + body).get_payload()
            name, body = (
                json.loads(metadata.get_payload())["name"],
                content.get_payload(decode=True),
            )
            if query.get("ifGenerationMatch") == "0" and name in self.server.objects:
                return self.send_reply(
                    412, {"error": {"code": 412, "message": "Precondition Failed"}}
                )
        self.server.objects[name] = next(self.server.generations), body
        return self.send_reply(200, self.get_object_metadata(name))

    def list_objects(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and query.get("startOffset", "") <= name < query.get(
                "endOffset", "~"
            ):
                head, slash, _ = name[len(prefix) :].partition("/")
                if slash and "delimiter" in query:
                    prefixes.add(prefix + head + slash)
                else:
                    items.append(self.get_object_metadata(name))
        return self.send_reply(
            200, {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}
        )


@contextlib.contextmanager
def serve_bucket():
    """Yields the objects by name, and environment variables that restrict clients to loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.generations, server.lock = {}, itertools.count(2), threading.Lock()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        environment = {
            **dict.fromkeys(
                ["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"], f"http://{host}"
            ),
            **dict.fromkeys([f"GCE_METADATA_{x}" for x in ("HOST", "ROOT", "IP")], host),
            "NO_GCE_CHECK": "true",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "FSSPEC_GCS_TOKEN": "anon",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
        }
        try:
            yield server.objects, environment
        finally:
            server.shutdown()
