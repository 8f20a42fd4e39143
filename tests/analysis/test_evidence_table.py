import numpy as np
import pandas as pd
import pytest

from trialwise.analysis.evidence_table import build_evidence_matrix
from trialwise.errors import InputError

TABLE = pd.DataFrame(
    {"subject": ["NA", "007", "007", "NA"], "model": ["b", "a", "b", "a"], "log_evidence": [-1.0, -2, -3, -4]}
)


def test_rows_may_come_in_any_order_with_any_index():
    evidence = build_evidence_matrix(TABLE.astype({"model": "category"}).set_axis([3, 3, 0, 1]))
    assert list(evidence.subjects) == ["NA", "007"]
    assert list(evidence.models) == ["b", "a"]
    assert evidence.values.tolist() == [[-1, -3], [-4, -2]]


def test_subjects_may_differ_in_their_data_and_in_their_scale():
    table = TABLE.assign(
        scored=["x", "y", "y", "x"], log_evidence=[-1, None, None, -4], probability=[0.95, 1, 0, 0.05]
    )
    evidence = build_evidence_matrix(table)
    assert evidence.values.tolist() == [[-1, -np.inf], [-4, 0]]
    assert not evidence.is_absolute
    assert table["log_evidence"].isna().sum() == 2


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.drop(index=1), "Subject '007' has no row for model 'a'"),
        (TABLE.iloc[[0, 1, 2, 3, 2]], "Subject '007', model 'b' has duplicate rows"),
        (TABLE.assign(log_evidence=[0, 0, np.nan, 0]), "'007', model 'b' has a missing log_evidence"),
        (TABLE.assign(log_evidence=[0, 0, np.inf, 0]), "'007', model 'b' .* not finite"),
        (TABLE.assign(log_evidence=[0, 0, -np.inf, 0]), "'007', model 'b' .* not finite"),
        (
            TABLE.assign(log_evidence=[0, 0, "failed", 0]),
            "'007', model 'b' .*'failed', which is not a number",
        ),
        (TABLE.assign(log_evidence=[0, 0, None, 0], probability=0.5), "'007', model 'b' has only a probab"),
        (TABLE.assign(log_evidence=None, probability=[1, 1, -3, 0]), "'007', model 'b' .* outside 0 to 1"),
        (TABLE.assign(log_evidence=None, probability=[1, 0, 0, 0]), "'007' has probability 0 for every"),
        (TABLE.assign(scored=["x", "x", "y", "x"]), "subject '007', models 'b' and 'a' .* different data"),
        (TABLE.assign(subject=["NA", None, "007", "NA"]), "'subject' is empty in data row 2"),
        (TABLE.assign(model=["b", "", "b", "a"]), r"'model' is empty in data row 2 \(subject '007'\)"),
        (TABLE.drop(columns="log_evidence"), "no column 'log_evidence'. Its columns are: subject, model"),
        (TABLE.drop(columns="subject"), "no column 'subject'"),
        (TABLE.iloc[[1, 3]], "only model 'a'"),
        (TABLE.iloc[:0], "no rows"),
    ],
)
def test_invalid_table_error_names_subject_and_cause(table, message):
    with pytest.raises(InputError, match=message):
        build_evidence_matrix(table)
