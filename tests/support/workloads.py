"""Captures of five applications, a port scan and a flood, between namespaces. Needs root.

The sizes and pauses are seeded. The protocols are those of the kernel and the standard library.
"""

import http.client
import http.server
import random
import socket
import socketserver
import ssl
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from support.programs import TIMEOUT_SECONDS, run_command

DOWNLOAD_PORT, TLS_PORT, UPLOAD_PORT, TERMINAL_PORT, LOOKUP_PORT = 80, 443, 8080, 23, 5300
LABELS = {"tcp/80", "tcp/443", "tcp/8080", "tcp/23", "udp/5300"}
END_MARKER = b"end of the capture"


class FileHandler(http.server.BaseHTTPRequestHandler):
    """The path is the size of the response's body."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(bytes(int(self.path[1:])))

    do_PUT = do_GET

    def log_message(self, *_):
        pass


class EchoHandler(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(100):
            self.request.sendall(data)


class LookupHandler(socketserver.DatagramRequestHandler):
    def handle(self):
        self.wfile.write(3 * self.rfile.read())


def create_tls_contexts(directory, address):
    """Returns those of a server at `address`, and of a client that trusts it."""
    key, certificate = directory / "tls.key", directory / "tls.crt"
    run_command(
        *("openssl", "req", "-x509", "-newkey", "ed25519", "-noenc", "-subj", "/CN=server"),
        *("-addext", f"subjectAltName=IP:{address}", "-keyout", key, "-out", certificate),
    )
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(certificate, key)
    client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client_context.load_verify_locations(certificate)
    return server_context, client_context


class Workload:
    """A server, two clients and a stranger on one switch. The captures are taken at the server."""

    def __init__(self, network, processes):
        addresses = (f"10.0.0.{index}/24" for index in range(1, 5))
        _, self.server, *self.clients, self.stranger = network.add_switched_hosts(*addresses)
        self.processes, self.rng, self.exit_stack = processes, random.Random(1), ExitStack()

    def _start_server(self, server_class, port, handler, tls_context=None):
        with self.server.enter():
            server = self.exit_stack.enter_context(server_class(("", port), handler))
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        self.exit_stack.callback(server.shutdown)

    def __enter__(self):
        directory = self.processes.directory
        server_context, self.tls_context = create_tls_contexts(directory, self.server.address)
        self._start_server(socketserver.TCPServer, DOWNLOAD_PORT, FileHandler)
        self._start_server(socketserver.TCPServer, UPLOAD_PORT, FileHandler)
        self._start_server(socketserver.TCPServer, TLS_PORT, FileHandler, server_context)
        self._start_server(socketserver.TCPServer, TERMINAL_PORT, EchoHandler)
        self._start_server(socketserver.UDPServer, LOOKUP_PORT, LookupHandler)
        return self

    def __exit__(self, *_):
        self.exit_stack.close()

    def _transfer_file(self, port):
        size, address = int(self.rng.lognormvariate(8.5, 1)), self.server.address
        connection = (
            http.client.HTTPSConnection(address, port, context=self.tls_context)
            if port == TLS_PORT
            else http.client.HTTPConnection(address, port)
        )
        with closing(connection):
            if port == UPLOAD_PORT:
                connection.request("PUT", "/0", bytes(size))
            else:
                connection.request("GET", f"/{size}")
            connection.getresponse().read()

    def _exchange_messages(self, port, socket_type, max_count, max_size):
        with socket.socket(type=socket_type) as client:
            client.settimeout(TIMEOUT_SECONDS)
            client.connect((self.server.address, port))
            for _ in range(self.rng.randint(1, max_count)):
                client.send(bytes(self.rng.randint(1, max_size)))
                client.recv(1500)
                time.sleep(self.rng.uniform(0, 0.001))

    def run_applications(self, round_count):
        """Makes `round_count` connections of each application, from random clients."""
        ports = [DOWNLOAD_PORT, TLS_PORT, UPLOAD_PORT, TERMINAL_PORT, LOOKUP_PORT] * round_count
        for port in self.rng.sample(ports, len(ports)):
            with self.rng.choice(self.clients).enter():
                if port == TERMINAL_PORT:
                    self._exchange_messages(port, socket.SOCK_STREAM, 15, 3)
                elif port == LOOKUP_PORT:
                    self._exchange_messages(port, socket.SOCK_DGRAM, 3, 60)
                else:
                    self._transfer_file(port)
            time.sleep(self.rng.uniform(0, 0.02))

    def scan_ports(self, port_count):
        for port in range(10000, 10000 + port_count):
            with self.stranger.open_socket(socket_type=socket.SOCK_STREAM) as scanner:
                scanner.connect_ex((self.server.address, port))

    def send_flood(self, packet_count):
        with self.stranger.open_socket() as sender:
            for _ in range(packet_count):
                sender.sendto(bytes(512), (self.server.address, 9))

    @contextmanager
    def capture(self, path):
        tcpdump = self.server.start_capture(self.processes, path)
        yield
        with self.clients[0].open_socket() as sender:
            sender.sendto(END_MARKER, (self.server.address, 9))
        tcpdump.wait_until(lambda: END_MARKER in path.read_bytes()[-4096:], "the last packet")
        tcpdump.stop()


def capture_workloads(network, processes, round_count):
    """Returns the paths of a calm capture, and of one with calm traffic, a scan and a flood."""
    calm_path, attack_path = (processes.directory / f"{name}.pcap" for name in ("calm", "attack"))
    with Workload(network, processes) as workload:
        with workload.capture(calm_path):
            workload.run_applications(round_count)
        with workload.capture(attack_path):
            workload.run_applications(round_count)
            workload.scan_ports(1000)
            workload.send_flood(5000)
    return calm_path, attack_path


def classify_phases(packets, warm_up_ns):
    """Returns masks of the attack capture's packets, in order of time, by the phase's name."""
    is_stranger = packets["src_ip"] == np.void(socket.inet_aton("10.0.0.4") + bytes(12))
    is_warm = packets["time_ns"] >= packets["time_ns"][0] + warm_up_ns
    return {
        "calm": is_warm & (is_stranger.cumsum() == 0),
        "scan": is_stranger & (packets["protocol"] == socket.IPPROTO_TCP),
        "flood": is_stranger & (packets["protocol"] == socket.IPPROTO_UDP),
    }
