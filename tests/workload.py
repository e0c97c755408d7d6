"""Products for tests of processes and threads: one that is worth sharing out, and one that never ends."""

import os
from pathlib import Path

import numpy as np

import lowp
from lowp._cpu import host

WEIGHTS = np.full((256, 256), -3, np.int8)


def use_threads(count):
    """Runs this many threads, even on a machine with fewer cores."""
    host.usable_cores = lambda: count
    lowp.set_num_threads(count)


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def is_asleep(thread_id):
    return Path(f"/proc/self/task/{thread_id}/stat").read_text().rpartition(") ")[2].startswith("S")


def multiplies_correctly(value=2, layer=None):
    a = np.full((200 + value, 256), value, np.uint8)
    return bool(((layer(a) if layer else lowp.matmul(a, WEIGHTS)) == -768 * value).all())


def ones(*shape):
    """Of any size, since it is one byte."""
    return np.broadcast_to(np.int8(1), shape)


def deep_product(k=2**31 - 1):
    """Takes hours at its full depth."""
    return lowp.matmul(ones(500, k), ones(k, 500), output=lowp.Accumulator(np.int64))
