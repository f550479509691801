"""What a seed decides at the outset: the job, its program, and which faults it will meet."""

from dataclasses import dataclass, replace

from simulation.faults import CONTROL_FAULTS, GENTLE_FAULTS, WORKER_FAULTS


@dataclass(frozen=True)
class Plan:
    size: int
    min_size: int
    max_size: int | None
    controllers: int
    heartbeat_timeout: float
    step_seconds: float
    loops: tuple[int, ...]  # Their numbers of steps.
    first_states: int  # How many different ones the workers start with.
    uses_steps: bool
    overlaps: bool
    agrees_in_steps: bool
    agrees_between_loops: bool
    calls_after_commit: bool
    calls_on_change: bool
    fails_afterwards: float  # The chance for each worker, before it closes and again after.
    has_launcher: bool
    runs_twice: bool
    faults: int
    kinds: tuple[str, ...]  # Few, which gives combinations that an even mix would hardly ever.
    joiners: int
    bad_writes: float  # The share of writes that fail.
    damage: float  # The share of transfers that are damaged.
    loses_control_plane: bool  # For good, once the job runs.
    points: tuple[str, ...] = ()  # If given, faults strike nowhere else.


def draw_plan(random, focus):
    def chance(share):
        return random.random() < share

    size, loops = random.choice((1, 2, 2, 3, 3, 3, 3, 4, 4, 5)), random.choice((1, 1, 2, 3))
    size = focus.get("size", size)
    alone = chance(0.02) and not focus
    kinds = WORKER_FAULTS | CONTROL_FAULTS
    if chance(0.1):
        kinds = {kind: weight for kind, weight in kinds.items() if kind in GENTLE_FAULTS}
    chosen = random.choices(list(kinds), kinds.values(), k=random.randint(1, 6))
    plan = Plan(
        size=size,
        min_size=random.choice((1, 1, random.randint(1, size))),
        max_size=random.choice((None, size, size + 1)),
        controllers=random.choice((1, 2)),
        heartbeat_timeout=random.choice((0.5, 0.5, 1.0)),
        step_seconds=random.choice((0.03, 0.15, 0.3)),
        loops=tuple(random.randint(1, 12 // loops) for _ in range(loops)),
        first_states=random.choice((1, 3)),
        uses_steps=chance(0.85),
        overlaps=chance(0.3),
        agrees_in_steps=chance(0.15),
        agrees_between_loops=chance(0.3),
        calls_after_commit=chance(0.15),
        calls_on_change=chance(0.15),
        fails_afterwards=random.choice((0, 0, 0, 0.2)),
        has_launcher=chance(0.6),
        runs_twice=chance(0.12) and not alone,
        faults=0 if alone else random.randint(1, 8),
        kinds=tuple(kind.__name__ for kind in chosen),
        joiners=0 if alone else random.randrange(3),
        bad_writes=random.choice((0, 0, 0.1, 0.4)),
        damage=0 if alone else random.choice((0, 0, 0, 0.15)),
        loses_control_plane=alone,
    )
    return replace(plan, **focus)
