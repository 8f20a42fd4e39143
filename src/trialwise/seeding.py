"""Digests of JSON data, and random number generators that depend on nothing else."""

import hashlib
import json
from typing import Any

import numpy as np


def compute_json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def derive_rng(seed: int, *names: str) -> np.random.Generator:
    """Random numbers that depend on the seed and these names, and on nothing else in the study."""
    return np.random.default_rng(int(compute_json_digest([seed, *names]), 16))
