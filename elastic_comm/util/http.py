"""Serves metrics from threads of its own, so that no scraper can hold up anything else."""

import contextlib
import errno
import logging
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler

from elastic_comm.security.owner import is_owner

log = logging.getLogger("elastic_comm")

SCRAPES_MAX = 8
SCRAPE_SECONDS = 10.0


class _Forbidden(BaseHTTPRequestHandler):
    error_content_type, error_message_format = "text/plain", "%(explain)s\n"

    def do_GET(self) -> None:
        advice = "To publish these metrics, set metrics_port, or the controller's --metrics-port."
        self.send_error(403, explain=advice)

    def log_message(self, *_: object) -> None:
        pass


class MetricsServer:
    """Sleeps until a scraper comes. When all its threads are taken, the oldest scrape makes way.

    Until `published` is set, it answers only this host's user who runs it.
    """

    def __init__(
        self,
        address: str,
        port: int,
        handler: type[BaseHTTPRequestHandler],
        published: threading.Event | None = None,
    ) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.socket(family)
        try:
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._listener.bind((address, port))
            self._listener.listen()
        except OSError:
            self._listener.close()
            raise
        self.port: int = self._listener.getsockname()[1]
        self._handler, self._published = handler, published
        self._scrapes: dict[socket.socket, threading.Thread] = {}  # Oldest first.
        self._thread = threading.Thread(target=self._serve, name="ec-metrics", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while True:
            try:
                scraper, client = self._listener.accept()
            except OSError as problem:
                if problem.errno in (errno.EINVAL, errno.EBADF):
                    return
                time.sleep(1)
                continue
            scrapes = list(self._scrapes.items())
            if len(scrapes) >= SCRAPES_MAX:
                _hang_up(scrapes[0][0])
                scrapes[0][1].join(SCRAPE_SECONDS)
            scraper.settimeout(SCRAPE_SECONDS)
            thread = self._scrapes[scraper] = threading.Thread(
                target=self._answer, args=(scraper, client), name="ec-scrape", daemon=True
            )
            thread.start()

    def _answer(self, scraper: socket.socket, client: tuple[str, int]) -> None:
        try:
            is_public = self._published is None or self._published.is_set()
            handler = self._handler if is_public or is_owner(client[:2], self.port) else _Forbidden
            handler(scraper, client, self)  # type: ignore[arg-type]
        except Exception:
            log.debug("a scrape failed", exc_info=True)
        finally:
            del self._scrapes[scraper]
            _hang_up(scraper)  # A forked child may hold a copy.
            scraper.close()

    def stop(self) -> None:
        _hang_up(self._listener)
        self._thread.join(1)
        self._listener.close()
        for scraper in list(self._scrapes):
            _hang_up(scraper)


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
