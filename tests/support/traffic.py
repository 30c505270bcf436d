"""Real TCP and UDP between the hosts of support.network, from sockets in this process."""

import fcntl
import selectors
import socket
import struct
import termios
import threading
import time
from contextlib import ExitStack, suppress

from support.captures import MS, SECOND
from support.programs import wait_until

SO_MAX_PACING_RATE, SO_SNDBUFFORCE = 47, 32
SEND_BUFFER_BYTES = 16 << 20  # large enough that sendall() does not block
UDP_HEADER_BYTES = 28


def get_address_family(host):
    return socket.AF_INET6 if ":" in host.address else socket.AF_INET


def count_unacked_bytes(connection):
    return struct.unpack("i", fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))[0]


def wait_until_delivered(*connections):
    wait_until(lambda: not any(map(count_unacked_bytes, connections)), "TCP to deliver its data")


def wait_for_next_window(every_ms):
    """Sleeps until the next window of `every_ms` starts, and returns its start in ns."""
    start = (time.time_ns() // (every_ms * MS) + 1) * every_ms * MS
    time.sleep(max(0, start - time.time_ns()) / SECOND)
    return start


def send_within_window(every_ms, send):
    """Calls send() until one call fits in a single window, and returns that window's start.

    On a busy machine an attempt can overrun. Its packets then fall in earlier windows.
    """

    def try_send():
        start = wait_for_next_window(every_ms)
        send()
        return time.time_ns() < start + every_ms * MS and start

    return wait_until(try_send, f"the traffic to fit in {every_ms} ms")


class Traffic:
    """Owns sockets, and a thread that reads and discards all data that reaches the servers."""

    def __init__(self):
        self.sockets, self.servers = ExitStack(), set()
        self.selector, self.stop_event = selectors.DefaultSelector(), threading.Event()
        self.reader = threading.Thread(target=self._poll_sockets)

    def _open_socket(self, host, socket_type):
        return self.sockets.enter_context(host.open_socket(get_address_family(host), socket_type))

    def _accept(self, listener):
        connection = self.sockets.enter_context(listener.accept()[0])
        self.selector.register(connection, selectors.EVENT_READ, self._discard)

    def _discard(self, receiver):
        with suppress(ConnectionError):
            if receiver.recv(1 << 20) or receiver.type == socket.SOCK_DGRAM:
                return
        self.selector.unregister(receiver)
        receiver.close()

    def _poll_sockets(self):
        while not self.stop_event.is_set():
            for key, _ in self.selector.select(0.05):
                key.data(key.fileobj)

    def _start_server(self, host, port, socket_type):
        if (host, port, socket_type) in self.servers:
            return
        self.servers.add((host, port, socket_type))
        server = self._open_socket(host, socket_type)
        server.bind((host.address, port))
        if socket_type == socket.SOCK_STREAM:
            server.listen(1024)
        handler = self._accept if socket_type == socket.SOCK_STREAM else self._discard
        self.selector.register(server, selectors.EVENT_READ, handler)

    def connect_tcp(self, source, destination, port, mbps=None):
        """Returns a connection to a discard server. With `mbps`, the kernel paces it."""
        self._start_server(destination, port, socket.SOCK_STREAM)
        connection = self._open_socket(source, socket.SOCK_STREAM)
        # BBR, which some machines default to, would smooth the bursts by pacing.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, SEND_BUFFER_BYTES)
        if mbps:
            connection.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, int(mbps * 1e6 / 8))
        connection.connect((destination.address, port))
        return connection

    def connect_udp(self, source, destination, port):
        """Returns a connected socket. A static neighbour entry keeps datagrams from queueing."""
        self._start_server(destination, port, socket.SOCK_DGRAM)
        mac_address = destination.run("cat", "/sys/class/net/eth0/address").stdout
        source.run_ip(f"neighbour replace {destination.address} lladdr {mac_address} dev eth0")
        sender = self._open_socket(source, socket.SOCK_DGRAM)
        sender.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, SEND_BUFFER_BYTES)
        sender.connect((destination.address, port))
        return sender

    def connect_routed_udp(self, source, address, port, server=None):
        """Returns a socket connected to `address`. `server`, if given, is the receiving host."""
        if server:
            self._start_server(server, port, socket.SOCK_DGRAM)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        sender = self.sockets.enter_context(source.open_socket(family))
        sender.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, SEND_BUFFER_BYTES)
        sender.connect((address, port))
        return sender

    def __enter__(self):
        self.reader.start()
        return self

    def __exit__(self, *_):
        self.stop_event.set()
        self.reader.join()
        self.sockets.close()
        self.selector.close()


def send_datagrams(sender, count, volume=1000, mbps=None):
    """Sends `count` IPv4 packets of `volume` bytes each, back to back or at `mbps`."""
    start = time.monotonic()
    for index in range(count):
        if mbps:
            time.sleep(max(0, start + index * volume * 8 / (mbps * 1e6) - time.monotonic()))
        sender.send(bytes(volume - UDP_HEADER_BYTES))
