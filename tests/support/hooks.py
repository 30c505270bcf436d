"""Receivers for hooks: scripts, a webhook and Debian's Alertmanager."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.programs import parse_json_lines, wait_until
from support.web import fetch_http, find_free_address


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def read_log(path):
    return parse_json_lines(path.read_text()) if path.exists() else []


def wait_for_log(path, count=1):
    """Returns the incidents in a hook's log, once there are `count` of them."""
    wait_until(lambda: len(read_log(path)) >= count, f"{count} lines in {path}")
    return read_log(path)


def get_hook_metric(address, name, hook):
    """Returns the value of trumpet_hook_NAME for `hook`, or None until the server responds."""
    match = re.search(
        rf'^trumpet_hook_{name}{{hook="{hook}"}} (\d+)$', fetch_http(address, "/metrics")[1], re.M
    )
    return match and int(match[1])


class Webhook:
    """Answers each POST with `status`. `accepted` and `rejected` list (path, JSON body)."""

    def __init__(self):
        self.status, self.accepted, self.rejected = 204, [], []
        webhook = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = webhook.status
                (webhook.accepted if status == 204 else webhook.rejected).append((self.path, body))
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=[0.05], daemon=True).start()

    def get_bodies(self, path):
        return [body for request_path, body in list(self.accepted) if request_path == path]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()


def define_webhooks(webhook, *names):
    """Returns a --hook option for each of `names`, which posts to /NAME on `webhook`."""
    return [f"--hook={name}={webhook.url}/{name}" for name in names]


class Alertmanager:
    """Runs Alertmanager with its default timings. It notifies `webhook_url`, if given."""

    def __init__(self, processes, webhook_url=None):
        self.address = find_free_address()
        self.target = f"alertmanager:http://{self.address}"
        receiver = {"name": "r", "webhook_configs": [{"url": webhook_url}] if webhook_url else []}
        path = processes.directory / "alertmanager.yml"
        path.write_text(json.dumps({"route": {"receiver": "r"}, "receivers": [receiver]}))
        files = [f"--config.file={path}", f"--storage.path={processes.directory}/alertmanager"]
        listen = [f"--web.listen-address={self.address}", "--cluster.listen-address="]
        processes.start("prometheus-alertmanager", *files, *listen).wait_for_text("Listening")

    def get_firing_labels(self, kind="firing"):
        alerts = json.loads(fetch_http(self.address, "/api/v2/alerts")[1])
        return [alert["labels"] for alert in alerts if alert["labels"]["kind"] == kind]
