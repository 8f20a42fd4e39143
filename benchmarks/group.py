"""CPU time of group model selection and of writing a large table: python benchmarks/group.py"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import time_call

from trialwise.analysis.group import compare
from trialwise.storage.store import ResultStore

SUBJECT_COUNT = 10_000
MODEL_COUNT = 20
ROW_COUNT = 1_000_000


def time_group_selection(rng: np.random.Generator) -> None:
    subjects = [f"s{index}" for index in range(SUBJECT_COUNT)]
    models = [f"model-{index}" for index in range(MODEL_COUNT)]
    table = pd.MultiIndex.from_product([subjects, models]).to_frame(index=False, name=["subject", "model"])
    for sd in (10, 1, 0.01, 1e-6, 0):
        table["log_evidence"] = rng.normal(-1e6, sd, len(table))
        _, seconds = time_call(compare, table)
        _, family_seconds = time_call(compare, table, families={"small": models[:5], "large": models[5:]})
        print(f"{SUBJECT_COUNT} x {MODEL_COUNT}, SD {sd:g}: {seconds:.2f} s; families {family_seconds:.2f} s")


def time_table_writing(rng: np.random.Generator) -> None:
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 7)))
    table = table.assign(subject="s1", model="levy", trial=range(ROW_COUNT))
    with tempfile.TemporaryDirectory() as directory:
        _, seconds = time_call(ResultStore(Path(directory), "study").write_table, "trialwise.csv", table)
        _, pandas_seconds = time_call(table.to_csv, Path(directory, "pandas.csv"), float_format="%.7g")
    print(f"{table.shape}: write_table {seconds:.1f} s; DataFrame.to_csv {pandas_seconds:.1f} s")


if __name__ == "__main__":
    time_group_selection(np.random.default_rng(0))
    time_table_writing(np.random.default_rng(0))
