import numpy as np
import pandas as pd
import pytest

from trialwise.data.diagnostics import list_warning_messages
from trialwise.data.read import read

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "subject": np.repeat(["s1", "s2"], 100),
        "block": np.tile(np.repeat([1, 2], 50), 2),
        "rt": RNG.lognormal(-0.5, 0.3, 200),
        "correct": RNG.binomial(1, 0.8, 200),
        "level": RNG.choice(["easy", "hard"], 200),
    }
)
IS_EARLY = TABLE.index % 100 < 10


def test_trials_in_running_order_raise_no_warning():
    assert list_warning_messages(read(TABLE)) == []


@pytest.mark.parametrize(
    ("table", "warning"),
    [
        (TABLE.sort_values("rt"), "subjects s2, s1 look sorted by response time"),
        (TABLE.sort_values(["subject", "block", "level", "rt"]), "sorted by response time"),
        (TABLE.sort_values(["subject", "level"]), "sorted by 'level'"),
        (TABLE.sort_values(["subject", "correct"]), "sorted by 'correct'"),
        (TABLE.assign(trial=range(200)).sample(frac=1, random_state=0), "add --trial trial"),
        (TABLE.assign(rt=TABLE["rt"].where(TABLE.index < 100)), "No scored response from subject s2"),
        (TABLE.assign(rt=np.tile(TABLE["rt"][:100], 2)), "twice, in subject s1, subject s2"),
        (TABLE.assign(rt=TABLE["rt"].clip(upper=0.9)), "add --deadline 0.9"),
        (TABLE.replace({"s2": "S1"}), "The ids s1, S1"),
        (TABLE.assign(level=TABLE["level"].mask(IS_EARLY, "Easy")), "Easy, "),
        (TABLE.assign(phase=np.where(IS_EARLY, "practice", "")), "--where \"phase != 'practice'\""),
        (TABLE.assign(task=np.where(IS_EARLY, "lure", "go"), rt=TABLE["rt"].mask(IS_EARLY)), "task 'lure'"),
    ],
)
def test_suspect_table_triggers_warning(table, warning):
    assert warning in "\n".join(list_warning_messages(read(table)))


def test_rounded_rts_do_not_trigger_deadline_warning():
    assert list_warning_messages(read(TABLE.assign(rt=TABLE["rt"].round(1)))) == []


def test_unordered_sessions_trigger_warning():
    table = TABLE.assign(day=TABLE["block"].mask(TABLE["subject"] == "s2", 3 - TABLE["block"]))
    (warning,) = list_warning_messages(read(table, session="day"))
    assert "sessions of subject s2 " in warning


def test_unused_session_column_is_named():
    table = TABLE.assign(Session=np.arange(len(TABLE)) // (len(TABLE) // 4))
    (warning,) = list_warning_messages(read(table))
    assert "--session Session" in warning
    assert list_warning_messages(read(table, session="Session")) == []
    assert list_warning_messages(read(TABLE.assign(session=1))) == []
