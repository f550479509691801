"""A TCP relay on loopback that can fall silent, or reset its connections."""

import contextlib
import socket
import struct
import threading


class Relay:
    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._forwarding = threading.Event()
        self._forwarding.set()
        self._muted = set()
        self.connections = []
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()
        self.resume()

    def pause(self):
        self._forwarding.clear()

    def resume(self):
        self._forwarding.set()

    def mute(self, index):
        """Drops what the n-th connection carries from now on, and leaves it open."""
        self._muted.update(self.connections[index])

    def reset(self):
        for pair in list(self.connections):  # Not those that are made in their place.
            for end in pair:
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self.connections.append((near, far))
                for source, sink in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self._forwarding.wait()
                if source not in self._muted:
                    sink.sendall(data)
        self._forwarding.wait()
        if source not in self._muted:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
