"""A UDP relay on loopback, which partitions one host from its controller without root."""

import select
import socket
import threading


class Relay:
    """The host sends to `address`. While `is_dropping` is set, every datagram is dropped."""

    def __init__(self, controller_address):
        self.is_dropping, self._is_done = False, False
        self._downstream = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._downstream.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._downstream.getsockname()[1]}"
        ip, port = controller_address.split(":")
        self._controller = (ip, int(port))
        self._thread = threading.Thread(target=self._forward)

    def _forward(self):
        host = None
        while not self._is_done:
            if not select.select([self._downstream], [], [], 0.05)[0]:
                continue
            datagram, sender = self._downstream.recvfrom(2048)
            if sender != self._controller:
                host = sender
            if not self.is_dropping:
                self._downstream.sendto(datagram, self._controller if sender == host else host)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_done = True
        self._thread.join()
        self._downstream.close()
