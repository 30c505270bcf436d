"""A controller that serves HTTPS, with an admin token and a read-only one."""

import http.client
import json
import ssl

from support.programs import TEM, Controller, parse_json_lines, run_command, run_tem
from support.web import find_free_address

TOKENS = {"deploy": "admin-token-0123456789", "viewer": "read-only-token-0123456789"}


def write_certificate(directory):
    """Writes a self-signed certificate for 127.0.0.1, and returns its path and its key's."""
    certificate_path, key_path = directory / "tls.crt", directory / "tls.key"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", key_path]
    subject = ["-subj", "/CN=tem", "-addext", "subjectAltName=IP:127.0.0.1"]
    run_command("openssl", "req", "-x509", *key, *subject, "-out", certificate_path)
    return certificate_path, key_path


class RemoteController(Controller):
    def __init__(self, processes, *options):
        directory = processes.directory
        self.http = find_free_address()
        self.url = f"https://{self.http}"
        self.certificate_path, key_path = write_certificate(directory)
        self.tokens_path = directory / "tokens"
        self.tokens_path.write_text(
            f"deploy admin {TOKENS['deploy']}\nviewer read-only {TOKENS['viewer']}\n"
        )
        for name, token in TOKENS.items():
            (directory / f"{name}.token").write_text(token + "\n")
        tls = ["--tls-cert", self.certificate_path, "--tls-key", key_path]
        super().__init__(
            processes, "--http", self.http, "--http-tokens", self.tokens_path, *tls, *options
        )

    def get_client_options(self, user="deploy"):
        token = ["--token-file", self.processes.directory / f"{user}.token"]
        return ["--server", self.url, *token, "--ca-file", self.certificate_path]

    def run_remotely(self, *arguments, user="deploy", **options):
        return run_tem(*self.get_client_options(user), *arguments, **options)

    def start_remotely(self, *arguments, user="deploy"):
        return self.processes.start(TEM, *self.get_client_options(user), *arguments)

    def open_request(self, method, path, body=None, user="deploy", **headers):
        """Returns the response, once its headers have arrived."""
        context = ssl.create_default_context(cafile=self.certificate_path)
        connection = http.client.HTTPSConnection(self.http, context=context, timeout=60)
        defaults = {"Content-Type": "application/json", "Connection": "close"}
        authorization = {"Authorization": f"Bearer {TOKENS[user]}"} if user else {}
        connection.request(method, path, body, defaults | authorization | headers)
        return connection.getresponse()

    def post_command(self, command, body, **options):
        """Returns the status and the messages. A `body` that is not text is sent as JSON."""
        text = body if isinstance(body, str) else json.dumps(body)
        with self.open_request("POST", f"/api/commands/{command}", text, **options) as response:
            return response.status, parse_json_lines(response.read().decode())
