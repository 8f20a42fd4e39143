import pytest

from trialwise.cli import main


def test_subject_level_columns_are_not_suggested_as_responses(tmp_path, capsys):
    rows = [f"{index // 10},{400 + index * 37 % 300},{'NY'[index % 3 > 0]}" for index in range(20)]
    (tmp_path / "trials.csv").write_text("\n".join(["subject,rt,hit", *rows]))
    with pytest.raises(SystemExit, match="0"):
        main(["check", str(tmp_path / "trials.csv")])
    output = capsys.readouterr().out
    assert "hit == 'Y'" in output
    assert "subject ==" not in output
