"""The peer: DeepSeek's EPLB for one node, written from its published description."""

import numpy as np


def eplb(counts: np.ndarray, devices: int, slots_per_device: int) -> np.ndarray:
    """Each spare slot goes to the expert with the most load per copy. Then copies go, heaviest first, to the
    lightest device with a free slot. Returns the experts of each device."""
    copies = np.ones(len(counts), int)
    for _ in range(devices * slots_per_device - len(counts)):
        copies[(counts / copies).argmax()] += 1
    weight = counts / copies
    held: list[list[int]] = [[] for _ in range(devices)]
    for expert in sorted(np.repeat(np.arange(len(counts)), copies).tolist(), key=lambda e: -weight[e]):
        min((row for row in held if len(row) < slots_per_device), key=lambda row: weight[row].sum()).append(expert)
    return np.array(held, np.int32)
