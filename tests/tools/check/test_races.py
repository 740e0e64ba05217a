"""The race detector on its own, against one that forgets nothing and lists every byte."""

import itertools
import random

import pytest

from npusim.tools.check import races, views


def random_geometry(chance):
    """A box of a [6, 8, 12] tensor in any order and with steps, a prefix, any strides at all, or the whole storage."""
    item_size, kind = chance.choice([1, 4, 4]), chance.random()
    if kind < 0.03:
        return ()
    if kind < 0.1:
        return item_size, 0, chance.randint(1, 6), chance.randint(1, 20), 96, 1
    if kind < 0.3:
        return item_size, chance.randrange(500), *chance.choices(range(1, 5), k=3), *chance.choices(range(40), k=3)
    offset, dims = 0, []
    for size, stride in chance.sample([(6, 96), (8, 12), (12, 1)], 3):
        taken = range(chance.randrange(size), size, chance.randint(1, 3))[: chance.choice([1, 1, 1, 2, size])]
        offset += taken.start * stride
        dims.append((len(taken), taken.step * stride))
    return item_size, offset, *itertools.chain(*zip(*dims))


def bytes_of(geometry):
    item_size, offset, *dims = geometry or (4, 0, 1000, 1)
    steps = ([index * stride for index in range(size)] for size, stride in zip(dims, dims[len(dims) // 2 :]))
    return {(offset + sum(at)) * item_size + byte for at in itertools.product(*steps) for byte in range(item_size)}


@pytest.mark.parametrize("solver_steps", [views._SOLVER_STEPS, 0], ids=["solved", "too hard"])
def test_overlap_agrees_with_listing_the_bytes(monkeypatch, solver_steps):
    monkeypatch.setattr(views, "_SOLVER_STEPS", solver_steps)
    chance, answers = random.Random(0), set()
    listed = [((1, True, *geometry), bytes_of(geometry)) for geometry in (random_geometry(chance) for _ in range(200))]
    for (one, its_bytes), (other, other_bytes) in itertools.combinations(listed, 2):
        answers.add(answer := races.overlap(one, other))
        assert answer == bool(its_bytes & other_bytes), (one, other)
    assert answers == {True, False}


def test_the_grid_finds_every_view_that_overlaps():
    chance, grid, filed = random.Random(1), views.Grid(list), {}
    for _ in range(800):
        geometry = random_geometry(chance)
        view, its_bytes = views.view_of(geometry), bytes_of(geometry)
        near = {other for cell in grid.near(view) for other in cell or ()}
        assert near >= {other for other, other_bytes in filed.items() if not its_bytes.isdisjoint(other_bytes)}
        filed[view] = its_bytes
        grid.cell(view).append(view)


class Orders:
    """For each stream, event and the host, the set of all the steps that come before it."""

    def __init__(self, detector, lanes):
        self.detector, self.lanes = detector, lanes
        self.before = {name: set() for name in (*range(lanes), "host", 100, 101)}

    def wait_at_random(self, chance):
        lane, event = chance.randrange(self.lanes), chance.choice([100, 101])
        edges = {
            "record_event": ([lane], event),
            "wait_event": ([event], lane),
            "synchronize_event": ([event], "host"),
            "synchronize_stream": ([lane], "host"),
            "synchronize_device": (range(self.lanes), "host"),
        }
        (action,) = chance.choices(list(edges), [10, 10, 2, 2, 0.2])
        self.detector.act(action, lane, event)
        sources, target = edges[action]
        kept = set() if action == "record_event" else self.before[target]
        self.before[target] = kept.union(*(self.before[source] for source in sources))

    def is_ordered(self, step, *lanes):
        return any(step in self.before[name] for name in (*lanes, "host"))


@pytest.mark.parametrize(("seed", "lanes", "waits"), list(itertools.product(range(2), [2, 9], [0, 0.05, 0.6])))
def test_each_streams_latest_rival_is_found_and_nothing_else(seed, lanes, waits):
    chance, detector = random.Random(seed), races.Detector()
    orders, accesses, verdicts = Orders(detector, lanes), [], set()
    for step in range(900):
        if chance.random() < waits:
            orders.wait_at_random(chance)
            continue
        lane, writes, geometry = chance.randrange(lanes), chance.random() < 0.4, random_geometry(chance)
        touched = bytes_of(geometry)
        rivals = {
            by: earlier
            for earlier, by, wrote, its_bytes in accesses
            if (wrote or writes) and not orders.is_ordered(earlier, lane) and not touched.isdisjoint(its_bytes)
        }
        found = detector.kernel("op", lane, step, (), [(1, writes, *geometry)])
        assert [(race.earlier.lane, race.earlier.origin) for race in found] == sorted(rivals.items())
        verdicts.add(bool(rivals))
        accesses.append((step, lane, writes, touched))
        orders.before[lane].add(step)
    assert verdicts == {True, False}


@pytest.mark.parametrize(("seed", "waits"), list(itertools.product(range(2), [0, 0.02, 0.5])))
def test_the_first_reuse_of_each_freed_byte_is_found_and_nothing_else(seed, waits):
    chance, detector = random.Random(seed), races.Detector()
    orders, last_use, verdicts = Orders(detector, 3), {}, set()
    for step in range(1, 2000):
        if chance.random() < waits:
            orders.wait_at_random(chance)
            continue
        lane, address, size = chance.randrange(3), chance.randrange(3000), chance.randint(1, 9)
        uses = {last_use.pop(byte) for byte in range(address, address + size) if byte in last_use}
        found = detector.kernel("op", lane, step, [(step, step, 0, address, size)], [(step, True)])
        assert {race.earlier.origin for race in found} == {use for use in uses if not orders.is_ordered(use, 0, lane)}
        verdicts.add(bool(found))
        orders.before[lane].add(step)
        recorded = chance.randrange(8)
        detector.act("record_stream", recorded, step)
        detector.release([step])
        if recorded != lane:
            last_use |= dict.fromkeys(range(address, address + size), step)
    assert verdicts == {True, False}


def test_what_the_host_has_waited_for_is_forgotten():
    detector = races.Detector()
    for number in range(2, 5000):
        detector.kernel("op", 1, None, [(number, number, 0, number, 1)], [(number, True), (1, True, 4, number, 1, 1)])
        detector.release([number])
        if number % 10 == 0:
            detector.host_waits(1)
    assert list(detector._storages) == [1]
    assert len(detector._storages[1].histories[True].log[1]) < 100 and len(detector._freed[0].spans) < 100


@pytest.mark.parametrize(
    "geometry",
    [
        lambda index: (4, index * 8, 8, 1),
        lambda index: (4, index, 8, 1, 5000, 1),
        lambda index: (4, index // 50 * 300 + index % 50 * 2, 3, 2, 100, 1),
    ],
    ids=["rows", "columns", "tiles"],
)
def test_an_access_is_compared_with_few_others(monkeypatch, geometry):
    detector, comparisons, overlaps = races.Detector(), itertools.count(), views.View.overlaps
    monkeypatch.setattr(views.View, "overlaps", lambda *pair: (next(comparisons), overlaps(*pair))[1])
    for index in range(3000):
        assert not detector.kernel("op", index % 32, index, (), [(1, True, *geometry(index))])
    assert next(comparisons) < 3000 * 12
    (race,) = detector.kernel("op", 40, None, (), [(1, False, *geometry(0))])
    assert race.earlier.origin == 0
