import random
from collections import Counter
from dataclasses import replace

import numpy as np

from dtf.data.schedule import Schedule, shuffled
from dtf.seeds import derive


def test_a_shuffle_is_a_permutation_however_it_is_read():
    for length in [*range(1, 70), 16384, 16385, 40000]:
        whole = shuffled(length, 1, 2, range(length))
        assert sorted(whole) == list(range(length))
        assert shuffled(length, 1, 2, range(length // 3, length - 1)) == whole[length // 3 : -1]


def test_shuffles_look_random():
    order = np.array(shuffled(20000, 0, 0, range(20000)))
    others = [
        np.arange(20000),
        np.roll(order, 1),
        shuffled(20000, 0, 1, range(20000)),
        shuffled(20000, 1, 0, range(20000)),
    ]
    assert all(abs(np.corrcoef(order, other)[0, 1]) < 0.03 for other in others)
    counts = Counter(pair for epoch in range(1000) for pair in enumerate(shuffled(5, 0, epoch, range(5))))
    assert len(counts) == 25 and all(150 < count < 250 for count in counts.values())


def test_a_huge_data_set_needs_no_memory():
    samples = shuffled(10**15, 0, 0, range(10**14, 10**14 + 1000))
    assert len(set(samples)) == 1000 and 9 * 10**14 < max(samples) < 10**15


def test_order_and_seeds_are_part_of_the_checkpoint_format():
    assert shuffled(10, 0, 0, range(10)) == [0, 9, 1, 3, 5, 6, 4, 8, 7, 2]
    assert derive(0, "step", 1) == 4238720567276977853


def test_ranks_together_cover_each_step_in_order():
    for seed in range(500):
        draw = random.Random(seed).randint
        samples, schedule = draw(1, 40), Schedule(40, draw(0, 9) or None, 0, True, 1, 0, draw(1, 9))
        assigned = [schedule.assign(samples, rank) for rank in range(schedule.size)]
        micro_batches = [places for mine in assigned for places in mine]
        assert [place for places in micro_batches for place in places] == list(range(samples))
        assert all(micro_batches) and max(map(len, assigned)) - min(map(len, assigned)) <= 1
        if schedule.micro_batch_size:
            assert micro_batches == replace(schedule, size=1).assign(samples)


def test_a_schedule_goes_on_from_any_of_its_steps():
    for seed in range(100):
        draw = random.Random(seed).randint
        length, schedule = draw(1, 30), Schedule(draw(1, 12), None, 0, True, draw(1, 3), 0, 1)
        steps = list(schedule.steps(length))
        assert sum(len(positions) for _, positions in steps) == length * schedule.epochs
        for done, (epoch, positions) in enumerate(steps, 1):
            assert list(schedule.steps(length, epoch, positions.stop)) == steps[done:]
            assert schedule.count_steps(length, epoch, positions.stop) == len(steps) - done
