"""The pure decisions about bad steps: what is a spike, and what a replay's result means."""

import json
import math
import random

import pytest

from dtf.loop.spikes import LEAST_VALUES, MOST_SPIKES_IN_A_ROW, WINDOW, SpikeDetector
from dtf.parallel.ddp.norm_trace import Key
from dtf.train.diagnosis import RankGroups, diagnose, first_difference, micro_batch_scores, standing_out


def detector_after(losses, factor=10):
    detector = SpikeDetector(factor)
    for loss in losses:
        detector.add({"loss": loss})
    return detector


@pytest.mark.parametrize("seed", range(20))
def test_exactly_the_planted_values_are_bad_and_a_resume_changes_nothing(seed):
    generator = random.Random(seed)
    scale, level = 10 ** generator.uniform(-6, 6), generator.choice([-3, 0, 3])
    unbroken, resumed, was_bad = SpikeDetector(10), SpikeDetector(10), False
    for number in range(300):
        value = scale * (level + 5 * 0.97**number + generator.random())
        is_bad = number >= LEAST_VALUES and not was_bad and generator.random() < 0.1
        if is_bad:
            value = generator.choice([math.nan, math.inf, -math.inf, 100 * scale, 1e30 * scale])
        if generator.random() < 0.2:
            stored, resumed = json.dumps(resumed.state_dict(), allow_nan=False), SpikeDetector(10)
            resumed.load_state_dict(json.loads(stored))
        for detector in (unbroken, resumed):
            assert detector.bad_names({"loss": value}) == (["loss"] if is_bad else [])
            rounded_otherwise = {"loss": value * generator.uniform(0.95, 1.05)}
            assert not detector.differ({"loss": value}, rounded_otherwise)
            assert detector.differ({"loss": value}, {"loss": scale * level}) == is_bad
            detector.add({"loss": value})
        was_bad = is_bad
    assert resumed.state_dict() == unbroken.state_dict() and len(unbroken.series["loss"].recent) == WINDOW


def test_a_short_or_flat_history_makes_no_spike_of_a_rise():
    assert not detector_after([1.0] * (LEAST_VALUES - 1)).bad_names({"loss": 1e9})
    assert not detector_after([1.0] * 20).bad_names({"loss": 1.9})
    assert detector_after([1.0] * 20).bad_names({"loss": 2.1})
    assert not detector_after([0.0] * 20).bad_names({"loss": 1.0})
    assert not detector_after([1.0] * 20, math.inf).bad_names({"loss": 1e300})


def test_a_lasting_rise_becomes_the_new_level():
    detector, found = detector_after([1.0] * 20), []
    for _ in range(20):
        found.append(bool(detector.bad_names({"loss": 50.0})))
        detector.add({"loss": 50.0})
    assert found == [True] * MOST_SPIKES_IN_A_ROW + [False] * (20 - MOST_SPIKES_IN_A_ROW)


def test_passes_on_either_side_of_the_threshold_do_not_differ():
    assert not detector_after([1.0] * 20).differ({"loss": 2.01}, {"loss": 1.99})


def simulate(generator, shape, fault):
    """Each rank's trace of two micro-batches through pipelines. `fault` is a rank and the number of one of its results.

    A wrong tensor reaches the next stage, and some of the stage's other tensor ranks, though not always its own rank.
    """
    copies, stages, width = shape
    traces = [{} for _ in range(copies * stages * width)]
    made = [0] * len(traces)

    def note(rank, kind, label, place, is_wrong):
        noise = generator.uniform(0.995, 1.005)
        traces[rank][Key(kind, label, place, 0)] = generator.choice([math.nan, 1e9]) if is_wrong else noise

    def compute(rank, kind, label, place, is_wrong):
        made[rank] += 1
        note(rank, kind, label, place, is_wrong := is_wrong or fault == (rank, made[rank]))
        return is_wrong

    for copy, place in ((copy, place) for copy in range(copies) for place in (0, 1)):
        wrong = [False] * width
        for direction, order in (("forward", range(stages)), ("backward", range(stages)[::-1])):
            for stage in order:
                ranks = [(stage * copies + copy) * width + part for part in range(width)]
                for rank, is_wrong in zip(ranks, wrong, strict=True) if stage != order[0] else ():
                    note(rank, "received", direction, place, is_wrong)
                made[ranks[0]] += 1
                if any(wrong) or fault == (ranks[0], made[ranks[0]]):  # An exchange within the stage.
                    reached = generator.randrange(width)
                    wrong = [part == reached or generator.random() < 0.5 for part in range(width)]
                for part, rank in enumerate(ranks):
                    if direction == "backward":
                        compute(rank, "gradient", "weight", place, wrong[part] and generator.random() < 0.8)
                        traces[rank][Key("gradient", "nothing but rounding", place, 0)] = 1e-9 * generator.random()
                    wrong[part] = compute(rank, "result", direction, place, wrong[part])
    return traces


@pytest.mark.parametrize("seed", range(10))
def test_the_faulty_rank_is_always_among_the_suspects(seed):
    generator = random.Random(seed)
    for _ in range(40):
        copies, stages, width = shape = [generator.randint(1, 3) for _ in range(3)]
        lines = [list(range(first, first + width)) for first in range(0, copies * stages * width, width)]
        groups = RankGroups(lines, [[rank for line in lines[copy::copies] for rank in line] for copy in range(copies)])
        culprit = generator.randrange(copies * stages * width)
        faulty, clean, clean_again = (
            simulate(generator, shape, fault) for fault in ((culprit, generator.randint(1, 6)), None, None)
        )
        with_fault, without = (list(map(first_difference, other, clean)) for other in (faulty, clean_again))
        assert not any(without)
        is_confirmed, suspects = diagnose(with_fault, without, groups)
        assert is_confirmed and culprit in suspects and len(suspects) <= stages * width
        if width == 1 or stages == 1:
            assert len(suspects) == width
        # A device that is wrong in a replay too is blamed only if other ranks show that the script is repeatable.
        is_confirmed, again = diagnose(with_fault, with_fault, groups)
        assert not is_confirmed and again == (suspects if len(suspects) < len(clean) else [])


def test_the_micro_batch_that_adds_most_to_a_gradient_stands_out():
    trace = {}
    for place, (weight, norm) in enumerate([(1, 0.5), (1, 90.0), (1, 90.2), (0, math.nan)]):
        trace |= {Key("weight", "", place, 0): weight, Key("gradient", "summed so far", place, 0): norm}
    assert standing_out(micro_batch_scores(trace, by_loss=False), 0) == [1]
