"""A stand-in for Cloud Storage's JSON API, in memory and on loopback.

Like the service, it has only whole, immutable objects with generations: no folders, appends or
renames. It answers as the metadata server too, so that no client looks for the real one.
"""

import contextlib
import email
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlparse

_generations = itertools.count(1)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def serve(self):
        url = urlparse(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, *headers = self.answer(url.path, query, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in (*headers, ("Content-Length", len(content))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, path, query, body):
        objects, missing = self.server.objects, (404, {"error": {"code": 404, "message": "none"}})
        if path.startswith("/batch"):
            names = re.findall(r"DELETE /storage/v1/b/bucket/o/(\S+)", body.decode())
            parts = []
            for index, name in enumerate(names):
                code = "204 No Content" if objects.pop(unquote(name), None) else "404 Not Found"
                parts.append(
                    f"--x\r\nContent-ID: <response-b+{index + 1}>\r\n\r\nHTTP/1.1 {code}\r\n"
                )
            return (
                200,
                "".join([*parts, "--x--"]).encode(),
                ("Content-Type", "multipart/mixed; boundary=x"),
            )
        if not (match := re.search(r"/b/bucket(/o)?/?(.*)", path)):
            return missing
        if not match[1]:
            return 200, {"kind": "storage#bucket", "name": "bucket", "locationType": "region"}
        name = unquote(match[2]) or query.get("name")

        kind = query.get("uploadType")
        if kind == "resumable":
            target = f"http://{self.headers['Host']}{path}?name={name or json.loads(body)['name']}"
            return 200, {}, ("Location", target + "&upload_id=1")
        if kind == "multipart":
            header = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            about, data = email.message_from_bytes(header + body).get_payload()
            name, body = json.loads(about.get_payload())["name"], data.get_payload(decode=True)
        if name is None:
            return 200, self.listing(query.get("prefix", ""), query.get("delimiter"))

        generation, content = objects.get(name, (0, None))
        if self.command == "GET" and content is None:
            return missing
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, {}
        if int(query.get("ifGenerationNotMatch", -1)) == generation:
            return 304, b""
        if self.command == "DELETE":
            return (204, b"") if objects.pop(name, None) else missing
        if self.command != "GET":
            objects[name] = next(_generations), body
        if query.get("alt") != "media":
            return 200, self.describe(name)
        version = ("x-goog-generation", generation)
        if not (span := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, version
        part = content[int(span[1]) : int(span[2] or len(content)) + 1]
        extent = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(content)}"
        return 206, part, version, ("Content-Range", extent)

    def describe(self, name):
        generation, content = self.server.objects[name]
        about = {"kind": "storage#object", "bucket": "bucket", "name": name}
        return about | {"size": str(len(content)), "generation": str(generation)}

    def listing(self, prefix, delimiter):
        names = sorted(name for name in self.server.objects if name.startswith(prefix))
        deep = {
            n: n[: n.index("/", len(prefix)) + 1]
            for n in names
            if delimiter and "/" in n[len(prefix) :]
        }
        items = [self.describe(name) for name in names if name not in deep]
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(set(deep.values()))}


@contextlib.contextmanager
def serving():
    """Gives the objects of gs://bucket by name, and the environment that points clients at it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.lock = {}, threading.Lock()
        server.socket.listen(256)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        environment = (
            dict.fromkeys(("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"), f"http://{host}")
            | dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host)
            | dict.fromkeys(("FSSPEC_GS_TOKEN", "FSSPEC_GCS_TOKEN"), "anon")
            | {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "NO_GCE_CHECK": "true"}
            | {"GOOGLE_APPLICATION_CREDENTIALS": "", "CLOUDSDK_CONFIG": "/nonexistent"}
        )
        try:
            yield server.objects, environment
        finally:
            server.shutdown()
