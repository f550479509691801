"""Connections that keep order, as TCP does, and that are delayed, cut, reset and given up on."""

from collections import deque

from simulation.scheduler import DEAD, FROZEN

END = object()  # The last message of a connection.


class Socket:
    """One end. Its owner sets `on_message`, and `on_silence` for after `patience` seconds."""

    def __init__(self, network, process, patience):
        self.network, self.process, self.patience = network, process, patience
        self.peer = self.on_message = self.on_silence = None
        self.open = True
        self.incoming = deque()
        self._stuck = 0  # How many of those met a cut.
        self._silent_since = None

    def send(self, message):
        if self.open:
            self.peer.expect(message)

    def expect(self, message):
        self.incoming.append(message)
        self.process.natively(self.network.delay(), self._arrive)

    def _arrive(self):
        if not (self.open and self.incoming):
            return
        if self.network.cuts and self.network.is_cut(self.process, self.peer.process):
            self._stuck += 1
        else:
            self.on_message(self.incoming.popleft())

    def close(self, quietly=False):
        if not quietly:
            self.send(END)
        self.open = False
        self.network.sockets.pop(self, None)

    def lose_tail(self):
        """Of what is on its way here, some may never come."""
        for _ in range(self.network.random.randint(0, len(self.incoming))):
            self.incoming.pop()

    def reset(self):
        for end in (self, self.peer):
            end.lose_tail()
            end.expect(END)

    def restart(self, backlog=()):
        """For a new owner, which gets what the last one put aside and has patience of its own."""
        for message in backlog:
            if self.open:
                self.on_message(message)
        self._silent_since = None
        self.reconsider()

    def reconsider(self):
        if not self.network.answers(self.peer.process, self.process):
            if self._silent_since is None:
                self._silent_since = since = self.process.time()
                self.process.natively(self.patience, self._give_up, since)
            return
        self._silent_since = None
        stuck, self._stuck = self._stuck, 0
        for _ in range(stuck):
            self.process.natively(self.network.delay(), self._arrive)

    def _give_up(self, since):
        if self.open and self._silent_since == since:
            self.on_silence()


class Network:
    def __init__(self, random):
        self.random = random
        self.sockets = {}  # As an ordered set.
        self.listeners = {}  # Processes by address.
        self.cuts = []  # Each is a function of two processes.
        self.lag = 0.0  # The chance that a message takes long.

    def delay(self):
        draw = self.random.random()
        return 0.04 * draw / self.lag if draw < self.lag else 0.001 * draw

    def is_cut(self, one, other):
        return any(cut(one, other) or cut(other, one) for cut in self.cuts)

    def answers(self, process, asker):
        """Whether `asker` hears from it, or from its host that it is dead."""
        silent = process.state == FROZEN or process.vanished
        return not (silent or (self.cuts and self.is_cut(process, asker)))

    def connect(self, one, other, patience, other_patience):
        near, far = Socket(self, one, patience), Socket(self, other, other_patience)
        near.peer, far.peer = far, near
        self.sockets[near] = self.sockets[far] = None
        if other.state == DEAD and not other.vanished:
            far.close()
        near.reconsider()
        far.reconsider()
        return near, far

    def changed(self):
        """Follows each cut, freeze and disappearance, and their ends."""
        for socket in self.sockets:
            socket.reconsider()

    def sockets_of(self, process):
        return [socket for socket in self.sockets if socket.process is process]

    def kill(self, process, vanish=False):
        process.state, process.vanished = DEAD, vanish
        for socket in self.sockets_of(process):
            socket.peer.lose_tail()
            socket.close(quietly=vanish)
        self.changed()
