"""The rules for what programs see: steps, retries, stops and the ends of loops.

Every state that a program makes is known by its line: the updates that led to it, one after
another. A run has one line, and a state is whole if it has one at all.
"""

import math
from typing import NamedTuple

STEP, RETRY, BARE, BETWEEN = "step", "retry", "bare call", "retry after the loop"
OVERLOOKED_MAX = 2  # Steps of one generation. A joiner may come and go between two looks.


class Update(NamedTuple):
    kind: str
    place: tuple[int, int]  # Of the last step.
    value: int

    def __str__(self):
        return f"{self.kind} {self.place} with {self.value}"


class History:
    def __init__(self, world, rules):
        self._world, self._rules, self._require = world, rules, rules.require
        self.lines = {(0, weights): () for weights in range(world.plan.first_states)}
        self._may_end = set()  # Steps after which somebody has stopped the loop.

    def _run(self, generation):
        return self._rules.runs[generation.run_id]

    def _counts(self, trainer, generation):
        """Not in a line that the run has left, as it does when a snapshot is handed over."""
        is_late = generation.number < self._run(generation).resumed_in
        return not (is_late or self._rules.memory.has_given_up(trainer))

    def worked(self, trainer, attempt, rows):
        members = [self._world.trainers[each.launch_id] for each in attempt.generation.members]
        if not any(each.oddity for each in members):
            starts = sorted({row[:2] for row in rows})
            self._require(len(starts) == 1, "transfer", f"a step began at {starts}")
        if not attempt.objected:
            self._run(attempt.generation).worked[attempt.result].add(_own_id(attempt.generation))

    def discarded(self, trainer, attempt):
        world = self._world
        world.note(trainer, f"discards {attempt}")
        problem = f"{attempt} was discarded, though workers have only joined and left"
        harmed = any(each.harmed or each.oddity for each in world.trainers.values())
        has_cause = world.faults.were_rough or harmed or world.survival.failures or self._may_end
        self._require(has_cause, "autonomy", problem)

    def stops(self, trainer, attempt):
        """For a step that has committed, or with `result` unknown one that may."""
        self._may_end.add((attempt.place, attempt.line))
        if attempt.result is not None:
            run = self._run(attempt.generation)
            run.stoppers[_own_id(attempt.generation)] = trainer, attempt.place

    def commit(self, trainer, attempt):
        world, generation = self._world, attempt.generation
        self._require(attempt.result is not None, "commit", f"{trainer} has no result to apply")
        if not self._counts(trainer, generation):
            return
        run = self._run(generation)
        for member in generation.member_ids:
            if member not in run.worked[attempt.result] and member not in run.departed:
                world.fail("commit", f"{attempt} committed without the work of {member}")
        enough = generation.size >= world.plan.min_size
        self._require(enough, "holders", f"{attempt} committed below min_size")
        self._take_up(run, attempt.line, generation)
        for member, (stopper, place) in run.stoppers.items():
            if place[0] == attempt.place[0] and place < attempt.place:
                is_told = member in generation.member_ids or world.survival.left_in_peace(stopper)
                self._require(not is_told, "stop", f"{attempt} committed after {stopper} stopped")
        if attempt.saw_joiners and trainer.worker.voting.joiners_wait():
            run.overlooked[generation.number].add(attempt.place)
            in_time = len(run.overlooked[generation.number]) <= OVERLOOKED_MAX
            self._require(in_time, "progress", f"joiners are still waiting after {attempt}")

    def updates(self, trainer, update, after):
        """It is about to make that state, in two halves."""
        self._world.note(trainer, f"applies {update}")
        line, generation = self.lines.get(trainer.training_state), trainer.worker.group.generation
        if line is None:
            return self._world.fail("holders", f"{trainer} updates {trainer.training_state}")
        self.lines[after] = (*line, update)
        problem = f"{update} does not follow {line[-1] if line else 'the start'}"
        self._require(update[:2] in self._next(line), "commit", problem)
        run, member = self._run(generation), _own_id(generation)
        # The others may have caught an error in that call, and gone on without this member.
        is_overtaken = update.kind == BARE and member in run.departed and len(run.line) > len(line)
        if is_overtaken or not self._counts(trainer, generation):
            return
        self._take_up(run, line, generation)
        if update.kind == BARE:
            run.called[update].add(member)
        if len(run.line) == len(line):
            run.line.append(update)
        is_the_line = run.line[: len(line) + 1] == [*line, update]
        other = ", ".join(map(str, run.line[len(line) :][:1])) or "of another line"
        rule = "retry" if update.kind in (RETRY, BETWEEN) else "commit"
        self._require(is_the_line, rule, f"{trainer} applies {update}, but another has {other}")

    def _take_up(self, run, line, generation):
        """The cases in which a run may go on from a state other than its newest."""
        if line is None:
            return
        if generation.number >= run.resumes_in:
            run.resumed_in, run.resumes_in = run.resumes_in, math.inf
            self._world.survival.resumed(run, line, generation)
            run.line[:] = line
            run.stoppers.clear()
        elif run.line[:-1] == list(line) and run.line and run.line[-1].kind == BARE:
            callers = run.called[run.line[-1]]
            if callers <= run.departed.keys() and callers.isdisjoint(generation.member_ids):
                run.line.pop()

    def _next(self, line):
        """The kinds and places of the updates that may follow. None stands for the end."""
        plan = self._world.plan
        if not line:
            return [(STEP, (0, 0))]
        kind, (loop, index) = last = line[-1][:2]
        found = []
        if kind == STEP and plan.retries_after_commits:
            return [(RETRY, last[1])]
        if kind == STEP and plan.bare_call in ("caught", "uncaught"):
            found.append((BARE, last[1]))
            if plan.bare_call == "uncaught":
                return found
        next_loop = (STEP, (loop + 1, 0)) if loop + 1 < len(plan.loops) else None
        if kind == BETWEEN:
            return [next_loop]
        if index + 1 < plan.loops[loop]:
            found.append((STEP, (loop, index + 1)))
        step = max(n for n, update in enumerate(line) if update.kind == STEP)
        if index + 1 == plan.loops[loop] or (last[1], line[:step]) in self._may_end:
            found.append((BETWEEN, last[1]) if plan.retries_after_loops else next_loop)
        return found

    def loop_ended(self, trainer, loop):
        generation, line = trainer.worker.group.generation, self.lines.get(trainer.training_state)
        self._world.note(trainer, f"ends loop {loop} in generation {generation.number}")
        if not self._counts(trainer, generation):
            return
        run = self._run(generation)
        self._take_up(run, line, generation)
        end = run.loop_ends.setdefault((run.resumed_in, loop), (generation.number, line))
        problem = (
            f"{trainer} ends loop {loop} in generation {generation.number}, others in {end[0]}"
        )
        self._require(end == (generation.number, line), "loop", problem)
        for member in generation.members:
            other = self._world.trainers[member.launch_id]
            problem = f"loop {loop} ended in a group with {other}, which never had its last state"
            self._require(line in other.lines_held, "loop", problem)

    def completed(self, trainer, run):
        line = self.lines.get(trainer.training_state)
        problem = (
            f"{trainer} came to the end of its program after {line[-1] if line else 'nothing'}"
        )
        self._require(line and None in self._next(line), "finish", problem)
        if self._counts(trainer, trainer.worker.group.generation):
            self._require(line == tuple(run.line), "finish", f"{problem}, which is not the run's")


def _own_id(generation):
    return generation.member_ids[generation.rank]
