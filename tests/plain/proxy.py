"""Stands between a client and a real Redis, and loses replies on cue."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

RESERVE, SETTLE = b"local listed", b"ZREMRANGEBYSCORE"
TAKE, MARK, FREE = b"return 'leased'", b"marker == token", b"== ARGV[1]"
RENEW = b"ipairs(KEYS)"
"""Words by which each step's script is known."""
OUTAGE = ["lose the request"] * 10_000


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        self.losing = False
        with socket.create_connection(("127.0.0.1", self.server.target)) as redis, suppress(OSError):
            threading.Thread(target=self.relay_replies, args=[redis], daemon=True).start()
            while request := self.request.recv(1 << 20):
                fate = self.server.fate(request)
                if fate == "lose the request":
                    break
                self.losing |= fate == "lose the reply"
                redis.sendall(request)
            redis.shutdown(socket.SHUT_RDWR)

    def relay_replies(self, redis):
        with suppress(OSError):
            while (reply := redis.recv(1 << 20)) and not self.losing:
                self.request.sendall(reply)
            self.request.shutdown(socket.SHUT_RDWR)


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.url = target, f"redis://127.0.0.1:{self.server_address[1]}"
        self.on(RESERVE, [])

    def on(self, step, fates):
        """The next requests of a step meet these fates. A function is called before its request goes on."""
        self.step, self.fates = step, list(fates)

    def fate(self, request):
        fate = self.fates.pop(0) if self.step in request and self.fates else None
        return fate() if callable(fate) else fate


@contextmanager
def running_proxy(server):
    with Proxy(server.port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
