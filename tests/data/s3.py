"""Moto's S3 server on loopback, behind a layer that counts what it sends and can misbehave."""

import os
import socket
import threading
import time
from contextlib import contextmanager

import fsspec
import pytest


class Faulty:
    """`fault(name)` is asked at each GET or PUT: None, "drop", "cut", "denied", or seconds to wait."""

    def __init__(self, app):
        self.app, self.fault, self.sent = app, lambda name: None, []

    def __call__(self, environ, start_response):
        name, method = environ["PATH_INFO"].rpartition("/")[2], environ["REQUEST_METHOD"]
        fault = self.fault(name) if method in ("GET", "PUT") else None
        if fault == "denied":
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response("403 Forbidden", [])
            yield b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
            return
        if isinstance(fault, float):
            time.sleep(fault)
        body = b"".join(self.app(environ, start_response))
        if fault in ("drop", "cut"):
            if fault == "cut":
                yield body[: len(body) // 2]
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            return
        if method == "GET":
            self.sent.append((name, len(body)))
        yield body


@contextmanager
def s3_server():
    """Yields the layer, with the empty bucket `sets` and a client `.fs`. Nothing leaves loopback."""
    from moto.server import create_backend_app
    from werkzeug.serving import WSGIRequestHandler, make_server

    class Quiet(WSGIRequestHandler):
        def log(self, *_):
            pass

    layer = Faulty(create_backend_app("s3"))
    server = make_server("127.0.0.1", 0, layer, threaded=True, request_handler=Quiet)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        patch.setattr(fsspec.config, "conf", {})
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        layer.fs = fsspec.filesystem(
            "s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"], use_listings_cache=False
        )
        try:
            layer.fs.mkdir("sets")
            yield layer
        finally:
            server.shutdown()
            server.server_close()
            layer.fs.clear_instance_cache()
