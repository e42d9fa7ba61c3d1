"""The archive in an object store. The server here has the few routes of S3 that are used."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.archive.support import (
    archived_through,
    archiver,
    bare_stack,
    check_history,
    negotiate_many,
    output,
    shrink,
)
from tests.support.waiting import eventually


@contextlib.contextmanager
def bucket(*, knows_ranges=True):
    objects = {}

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            headers |= {"Content-Length": len(body), "ETag": '"1"'}
            for name, value in headers.items():
                self.send_header(name, value)
            self.send_header("Last-Modified", self.date_time_string())
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        def do_PUT(self):
            objects[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            self.answer(200)

        def do_HEAD(self):
            self.answer(200 if self.path in objects else 404, objects.get(self.path, b""))

        def do_GET(self):
            if "list-type" in self.path:
                return self.answer(200, b"<ListBucketResult></ListBucketResult>")
            data = objects[self.path]
            if not knows_ranges:
                return self.answer(200, data)
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            place = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
            return self.answer(206, data[first : last + 1], **place)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }
        yield objects, environment
        server.shutdown()


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with bare_stack(tmp_path_factory.mktemp("objects")) as running:
        yield running


async def test_segments_are_written_to_a_bucket_and_read_from_it(stack, planner, coder):
    await shrink(stack, 64 << 10)
    with bucket(knows_ranges=False) as (_, env), archiver(stack, "--archive=s3://audit", env=env):
        await negotiate_many(planner, coder, 60)
        await eventually(lambda: "cannot archive" in (stack.folder / "archiver.log").read_text())
        assert output(stack, "audit", "retention")["records"] == 60
    with bucket() as (objects, env), archiver(stack, "--archive", "s3://audit/one", env=env):
        await negotiate_many(planner, coder, 90)
        await archived_through(stack, 60)
        check_history(stack, 150)
        assert all(name.startswith("/audit/one/") for name in objects)
        assert not (stack.folder / "archive").exists()
        del objects[name := min(objects)]
        messages = [
            each["message"] for each in output(stack, "audit", "verify", code=1)["problems"]
        ]
        assert any(f"{name.rpartition('/')[2]} is not in s3://audit/one" in m for m in messages)


@pytest.mark.parametrize("where", ["ftp://host/x", "s3://", "s3://key:secret@bucket", ""])
def test_a_location_that_is_none_is_refused(stack, where):
    said = stack.command("archiver", "--archive", where, code=2).stderr
    assert "--archive" in said
    assert "secret" not in said
