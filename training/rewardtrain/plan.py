"""Which examples make each step, and each process's passes. Steps follow from the seed, so a run can resume."""

import math

import numpy as np

from rewardserve.model.arrays import Ints


def steps_of(count: int, batch_size: int, epochs: float, seed: int) -> list[Ints]:
    generator = np.random.default_rng(seed)
    steps = []
    for _ in range(math.ceil(epochs)):
        order = generator.permutation(count)
        steps += [order[start : start + batch_size] for start in range(0, count, batch_size)]
    steps_per_epoch = math.ceil(count / batch_size)
    return steps[: math.ceil(epochs * steps_per_epoch)]


def shares_of(step: Ints, tokens: Ints, processes: int) -> list[list[int]]:
    """Each process's examples, largest first, so that all have about equal work. `tokens` has every example's size."""
    shares: list[list[int]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for number in sorted(step.tolist(), key=lambda number: -tokens[number]):
        lightest = loads.index(min(loads))
        shares[lightest].append(number)
        loads[lightest] += int(tokens[number])
    return shares


def passes_of(share: list[int], tokens: Ints, budget: float) -> list[list[int]]:
    """An example over the budget has a pass to itself."""
    passes: list[list[int]] = []
    loads: list[int] = []
    for number in share:
        size = int(tokens[number])
        for index, load in enumerate(loads):
            if load + size <= budget:
                passes[index].append(number)
                loads[index] += size
                break
        else:
            passes.append([number])
            loads.append(size)
    return passes
