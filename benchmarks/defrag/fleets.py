"""Seeded small fleets in which enough nodes are idle for a job, and fragmentation blocks it."""

from dataclasses import replace
from random import Random

from benchmarks.defrag.optimum import fits_now
from benchmarks.defrag.puzzle import SPARES, Job, Puzzle
from benchmarks.defrag.validity import layout_flaws

# The optimum may have to try every subset of them.
MAX_MOVABLE = 16
_ATTEMPTS = 10_000


def draw_puzzle(seed: int) -> Puzzle:
    random = Random(f"defrag/{seed}")
    # Chosen once, since the filter below would otherwise favour the small racks.
    rack_size, protect_from = random.choice([(18, 8), (18, 8), (10, 4)])
    for _ in range(_ATTEMPTS):
        empty = _empty_fleet(random, rack_size, protect_from)
        if not fits_now(empty):
            continue  # defrag works only for a job that the healthy hardware could run
        puzzle = _fill(random, empty)
        if (
            len(puzzle.idle()) >= puzzle.blocked.nodes
            and sum(map(puzzle.may_stop, puzzle.running)) <= MAX_MOVABLE
            and not fits_now(puzzle)
        ):
            return puzzle
    raise RuntimeError(f"seed {seed} gave no fragmented fleet")


def _empty_fleet(random: Random, rack_size: int, protect_from: int) -> Puzzle:
    sizes = [
        rack_size - random.choice([0, 0, 0, 0, 1, 2, rack_size // 2]) for _ in range(random.randint(2, 5))
    ]
    racks = {
        rack: tuple(f"{rack}{number:02}" for number in range(1, size + 1))
        for rack, size in zip("abcde", sizes, strict=False)
    }
    failed = frozenset(node for nodes in racks.values() for node in nodes if random.random() < 0.03)
    largest = rack_size - SPARES
    size = random.choice([largest, largest, largest * 3 // 4, largest // 2, protect_from - 1])
    blocked = Job("blocked", size * random.choice([1, 1, 2]), size, priority=random.choice([1, 1, 2]))
    return Puzzle(racks, failed, (), blocked, rack_size, protect_from)


def _fill(random: Random, puzzle: Puzzle) -> Puzzle:
    """Jobs land in racks at random, as if others had come and gone around them."""
    sizes = [size for size in (1, 1, 2, 2, 3, 4, 4, 6, 8, 12, 16) if size <= puzzle.rack_size - SPARES]
    leave_idle = puzzle.blocked.nodes + random.choice([0, 0, 1, 2, 4, 8])
    for number in range(40):
        size, slices = random.choice(sizes), random.choice([1, 1, 1, 2, 3])
        idle = set(puzzle.idle())
        if len(idle) - size * slices < leave_idle:
            continue
        on: list[str] = []
        for _ in range(slices):
            rooms = ([node for node in nodes if node in idle] for nodes in puzzle.racks.values())
            if roomy := [room for room in rooms if len(room) >= size]:
                on += random.choice(roomy)[:size]
                idle.difference_update(on)
        job = Job(
            f"j{number}",
            len(on),
            size,
            priority=random.choice([0, 0, 0, 0, 1, 1, 2]),
            restart_safe=random.random() < 0.9,
            interactive=random.random() < 0.04,
            checkpoint_time=random.choice([30, 30, 30, 5, 120, 600]),
            on=tuple(on),
        )
        fuller = replace(puzzle, running=(*puzzle.running, job))
        if on and not any(layout_flaws(fuller, {other.name: other.on for other in fuller.running})):
            puzzle = fuller
    return puzzle
