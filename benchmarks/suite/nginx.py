"""The webhooks' receiver: one nginx process that answers 204, and notes each request's id."""

import http.client
import shutil
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.suite.children import TrialError, spawn

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 4096; }}
http {{
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    log_format ids $http_webhook_id;
    keepalive_requests 1000000000;
    keepalive_timeout 3600;
    server {{
        listen 127.0.0.1:{port} backlog=4096;
        access_log off;
        location /hook {{ access_log arrivals ids buffer=1m; return 204; }}
        location /count {{ stub_status; }}
    }}
}}
"""


class Nginx:
    def __init__(self, stack: ExitStack, folder: Path) -> None:
        program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
        if program is None:
            raise TrialError("nginx is not installed. Install it, or give --webhook-url")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}/hook"
        self._folder = folder / "nginx"
        self._folder.mkdir()
        (self._folder / "nginx.conf").write_text(CONFIGURATION.format(port=port))
        self._process = spawn(stack, [program, "-p", self._folder, "-c", "nginx.conf", "-e", "stderr"])
        self._status = http.client.HTTPConnection("127.0.0.1", port)
        self._asked = 0
        stack.callback(self._status.close)
        while self._status.sock is None:
            if self._process.poll() is not None:
                raise TrialError("nginx did not start")
            try:
                self._status.connect()
            except ConnectionRefusedError:
                time.sleep(0.01)

    def count(self) -> int:
        self._status.request("GET", "/count")
        self._asked += 1
        return int(self._status.getresponse().read().splitlines()[2].split()[2]) - self._asked

    def stop(self) -> list[str]:
        """Returns the ids in the order of their arrival."""
        self._process.send_signal(signal.SIGTERM)  # on its way out it writes what it has buffered
        self._process.wait()
        return (self._folder / "arrivals").read_text().split()
