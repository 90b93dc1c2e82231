"""An S3 server on loopback that counts its traffic, and can go down and come back."""

import logging
import threading
import urllib.request

from moto.server import create_backend_app
from werkzeug.serving import make_server


class Server:
    def __init__(self):
        self.uploads = []
        self.uploaded_bytes = 0
        # An HTTP status with which to refuse every request.
        self.refusal = None
        self.answering = threading.Event()
        self.answering.set()
        self._app = create_backend_app("s3")
        self._port = 0
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.start()
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}/bucket", method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    @property
    def environment(self):
        """Everything that keeps a client to this server. A host name makes it use its resolver."""
        return {
            "AWS_ENDPOINT_URL": f"http://localhost:{self._port}",
            "AWS_ENDPOINT_URL_S3": f"http://localhost:{self._port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "localhost",
            "no_proxy": "localhost",
        }

    def start(self):
        self._server = make_server("127.0.0.1", self._port, self._serve, threaded=True)
        self._port = self._server.port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _serve(self, request, respond):
        self.answering.wait()
        if self.refusal:
            respond(self.refusal, [("Content-Length", "0")])
            return []
        if request["REQUEST_METHOD"] == "PUT":
            self.uploads.append(request["PATH_INFO"])
            self.uploaded_bytes += int(request.get("CONTENT_LENGTH") or 0)
        return self._app(request, respond)
