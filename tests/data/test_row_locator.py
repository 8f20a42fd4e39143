import pickle

import pytest

import trialwise as tw


@pytest.mark.parametrize(("separator", "expected"), [("\n", "line 4"), ("\n\n", "line 6")])
def test_line_numbers_reach_worker_processes(tmp_path, separator, expected):
    rows = ["a,0.4,1", "a,0.5,0", "b,0.6,1", "b,0.7,1"]
    (tmp_path / "data.csv").write_text("subject,rt,correct\n" + separator.join(rows))
    trials = pickle.loads(pickle.dumps(dict(tw.read(tmp_path / "data.csv").by_subject())["b"]))
    assert trials.locator.describe_row(trials["file"][0], trials["row"][0]) == expected


def test_a_pickled_subject_does_not_grow_with_the_file(tmp_path):
    sizes = []
    for row_count in (20, 2000):
        rows = [f"{min(index // 10, 1)},0.{40 + index % 37},{index % 2}" for index in range(row_count)]
        path = tmp_path / f"{row_count:04}.csv"
        path.write_text("subject,rt,correct\n" + "\n\n".join(rows))
        sizes.append(len(pickle.dumps(dict(tw.read(path).by_subject())["0"].__getstate__()["locator"])))
    assert sizes[0] == sizes[1]
