"""A running job of real_size.py, as its output shows it."""

import inspect
import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

TIMELINE_WIDTH = 88
WORKER = str(Path(__file__).with_name("real_size_worker.py"))


class Job:
    def __init__(self, launcher, arguments, verbose, patience):
        self._patience = patience
        self.began, self.events, self.lines = time.monotonic(), [], []
        self._marks = []  # Times, each with what the launcher has said or the kernel has done.
        self.pids = {}  # The newest worker of each place.
        self.standbys = set()  # The places that have one.
        self._verbose, self._output = verbose, queue.Queue(10_000)
        self._process = subprocess.Popen(
            [sys.executable, "-m", *launcher, WORKER, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """The next job needs the GPU's memory."""
        if self._process.poll() is None:
            processes = [psutil.Process(self._process.pid)]
            processes += processes[0].children(recursive=True)
            self._process.kill()
            for process in processes:
                self._signal(process.pid, signal.SIGKILL)
            psutil.wait_procs(processes, timeout=5)

    def _read(self):
        for line in self._process.stdout:
            self._output.put((time.monotonic(), line))
        self._output.put((0, None))

    def until(self, condition):
        """Reads the job's output until `condition()` is true, and returns its value."""
        deadline = time.monotonic() + self._patience
        while not (value := condition()):
            try:
                at, line = self._output.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                line = None
            if line is None or time.monotonic() > deadline:
                raise RuntimeError(self._explain(inspect.getsource(condition).strip()))
            self._note(at, line)
        return value

    def _explain(self, awaited):
        latest = {each.place: each for each in self.events}
        places = [
            f"place {place}: {each.event} at {each.time - self.began:.1f} s\n"
            for place, each in sorted(latest.items())
        ]
        what = "has ended" if self._process.poll() is not None else "has taken too long"
        return "".join([f"the job {what} in `{awaited}`\n", *places, *self.lines[-60:]])

    def _note(self, at, line):
        text = line.rstrip()
        if "EVENT " in line:
            event = SimpleNamespace(**json.loads(line.partition("EVENT ")[2]))
            self.events.append(event)
            self.pids[event.place] = event.pid
            at, text = event.time, f"[{event.place}] {getattr(event, 'text', event.event)}"
            if event.event == "step":
                text += f" {event.index}, size {event.size}, {event.snapshots} snapshots"
            elif event.event == "log":
                self.lines.append(f"{text}\n")
        else:
            self.lines.append(line)
            if text.startswith("elastic-comm: "):
                self._marks.append((at, text))
            if found := re.search(r"worker (\d+) has a standby", line):
                self.standbys.add(int(found[1]))
        if self._verbose:
            print(f"{at - self.began:8.3f} {text}", flush=True)

    def steps(self, place, after=0.0):
        own = (each for each in self.events if each.event == "step" and each.place == place)
        return [each for each in own if each.time > after]

    def pids_with(self, event):
        return {each.pid for each in self.events if each.event == event}

    def ready_spares(self):
        """One that is still starting may lose the vacant position to the victim's replacement."""
        ready = self.pids_with("rehearsed") - self.pids_with("step")
        return [place for place, pid in self.pids.items() if pid in ready]

    def timeline(self, killed, first):
        """Lines on all that has happened from a kill up to the step `first`."""
        marks = list(self._marks)
        for each in self.events:
            said = [(each.time, getattr(each, "text", each.event))]
            if each.event == "step":
                stages = {"began": "begins", "committed": "has committed", "time": "has applied"}
                times = ((vars(each).get(name, 0), text) for name, text in stages.items())
                said = [(at, f"{text} step {each.index}") for at, text in times]
            marks += [(at, f"[{each.place}] {text}") for at, text in said]
        marks = sorted(each for each in marks if killed < each[0] <= first.time)
        return [f"{at - killed:9.2f} s  {text[:TIMELINE_WIDTH]}" for at, text in marks]

    def more_steps(self, count, place=0):
        now = time.monotonic()
        self.until(lambda: len(self.steps(place, now)) >= count)

    def first_step_of_newcomer(self, killed):
        """For right after a kill. It is a replacement's or a spare's, whichever gets in."""
        known, start = self.pids_with("step"), len(self.events)

        def first():
            steps = (
                each for each in self.events[start:] if each.event == "step" and each.time > killed
            )
            return next((each for each in steps if each.pid not in known), None)

        return self.until(first)

    def kill(self, *places):
        self.standbys -= set(places)
        now = time.monotonic()
        for place in places:
            self._signal(self.pids[place], signal.SIGKILL)
        for place in places:
            arguments = place, self.pids[place]
            threading.Thread(target=self._note_exit, args=arguments, daemon=True).start()
        return now

    def _note_exit(self, place, pid):
        while psutil.pid_exists(pid):
            time.sleep(0.01)
        self._marks.append((time.monotonic(), f"[{place}] has exited"))

    def release(self, place):
        """Has a spare leave, which the launcher does not replace."""
        self._signal(pid := self.pids.pop(place), signal.SIGTERM)
        self.until(lambda: not psutil.pid_exists(pid))

    @staticmethod
    def _signal(pid, number):
        try:
            os.kill(pid, number)
        except ProcessLookupError:
            return
