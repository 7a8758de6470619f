import random

import pytest
import torch

from dtf.checkpoint.torch.staging import StagingBuffers


def awkward(draw):
    rows = draw.choice([0, 1, 3, 700, 2500])
    tensor = torch.randn(rows, 1000, dtype=torch.complex64)
    changes = [torch.conj, torch.t, torch.real, torch.sum, torch.clone]
    changes += [lambda whole: whole.conj().imag, lambda whole: whole[::2]]
    changes += [lambda whole, kind=kind: whole.real.to(kind) for kind in (torch.bfloat16, torch.float64, torch.int16)]
    return draw.choice([*changes, lambda whole: whole.real > 0])(tensor)


@pytest.mark.slow
def test_copies_are_equal_and_their_own_whatever_came_before():
    draw, staging = random.Random(0), StagingBuffers()
    for turn in range(25):
        tensors = {name: awkward(draw) for name in draw.sample("abcd", 3)}
        expected = {name: tensor.clone() for name, tensor in tensors.items()}
        with torch.inference_mode(turn % 2 == 0):
            copies = staging.copy(tensors, copiers=1)
        for tensor in tensors.values():
            tensor.zero_()
        torch.testing.assert_close(copies, expected, rtol=0, atol=0)


def test_the_memory_is_used_again_until_it_is_released():
    staging, state = StagingBuffers(), {"large": torch.zeros(1 << 20), "small": torch.zeros(3)}
    first, second = (staging.copy(state, copiers=2) for _ in range(2))
    assert all(first[name] is second[name] for name in state)
    staging.release()
    state["large"] += 1
    assert staging.copy(state, copiers=2)["large"].all() and not first["large"].any()
