import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

HEADER = "subject,model,log_evidence\n"
EVIDENCE = HEADER + "007,a,-10.5\n007,b,-90\n7,a,-10\n7,b,-90\nNA,a,-90\nNA,b,-10.25\n"


@pytest.fixture
def run_group(run_command):
    def run_group(text, *options, name="evidence.csv", status=0):
        Path(name).write_text(text, encoding="utf-8")
        output = run_command(["group", name, "--out", "group.csv", *options], status)
        return output.err if status else output.out

    return run_group


def read_table(name):
    return pd.read_csv(name, dtype={"subject": str}, keep_default_na=False)


@pytest.mark.parametrize(
    "text", [EVIDENCE, EVIDENCE.replace(",", ";").replace(".", ","), EVIDENCE.title() + ",,\n"]
)
def test_models_and_attributions_are_written_with_ids_as_typed(run_group, text):
    assert "0.600" in run_group(text)
    models = read_table("group.csv")
    assert list(models)[:5] == ["model", "count", "frequency", "exceedance", "protected_exceedance"]
    assert models["count"].tolist() == [3, 2]
    assert models["summed_log_evidence"].tolist() == [-110.5, -190.25]
    assert read_table("group_attributions.csv")["subject"].str.upper().unique().tolist() == ["007", "7", "NA"]


def test_names_are_neither_markup_nor_formulas(run_group):
    assert "[/bold]" in run_group(EVIDENCE.replace(",a,", ",[/bold],").replace(",b,", ",=1+1,"))
    assert read_table("group.csv")["model"].tolist() == ["[/bold]", "'=1+1"]


def test_probabilities_are_used_when_log_evidence_is_missing(run_group):
    run_group("subject,model,log_evidence,probability\n1,a,,1\n1,b,,0\n2,a,NA,1\n2,b,NA,0\n")
    assert read_table("group.csv")[["count", "summed_log_evidence"]].to_numpy().tolist() == [[3, ""], [1, ""]]


def test_family_counts_include_the_prior_count(run_group):
    run_group(
        EVIDENCE + "007,c,-99\n7,c,-99\nNA,c,-99\n",
        "--family",
        "x=a, c",
        "--family",
        "y=b",
        "--prior-count=2",
    )
    assert read_table("group_families.csv")[["family", "count"]].to_numpy().tolist() == [["x", 4], ["y", 3]]


def test_between_conditions_writes_hypotheses_and_levels(run_group):
    rows = [f"{row},{drug}" for drug in ("on", "off") for row in EVIDENCE.splitlines()[1:]]
    run_group("\n".join(["subject,model,log_evidence,drug", *rows]), "--between-conditions", "drug")
    assert read_table("group_between.csv")["count"].tolist() == [4, 1]
    assert read_table("group.csv")["condition"].tolist() == ["on", "on", "off", "off"]


def test_sum_over_cues_is_not_a_condition(run_group):
    rows = [f"{row},{cue}" for cue in ("high", "low", "(all)") for row in EVIDENCE.splitlines()[1:]]
    run_group("\n".join(["subject,model,log_evidence,cue", *rows]), "--between-conditions", "cue")
    assert set(read_table("group.csv")["condition"]) == {"high", "low"}


def test_between_groups_matches_the_analytic_odds(run_group):
    rows = [f"{row},{site}" for row, site in zip(EVIDENCE.splitlines()[1:], "xxxxyy", strict=True)]
    run_group("\n".join(["subject,model,log_evidence,site", *rows]), "--between-groups", "site")
    # The odds are B(3, 2) / (B(3, 1) B(1, 2)) = 1/2.
    assert read_table("group_between.csv")["probability"].tolist() == pytest.approx([1 / 3, 2 / 3])
    assert read_table("group_attributions.csv")["group"].tolist() == list("xxxxyy")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (EVIDENCE.replace("-10.25", ""), [], "evidence.csv: Subject 'NA', model 'b' has a missing"),
        (EVIDENCE.replace("-10.25", "-Inf"), [], "Subject 'NA', model 'b' .* not finite"),
        (EVIDENCE.replace("-10.25", "failed"), [], "Subject 'NA', model 'b' .*'failed'"),
        (HEADER + '1,a,"-1,088"\n1,b,"-1,095"\n', [], "thousands"),
        (HEADER + '1,a,-988\n1,b,"-1,095"\n', [], "thousands"),
        ("subject,model,log_evidence,scored\n1,a,-1,01\n1,b,-2,1\n", [], "different data"),
        (EVIDENCE.replace("log_evidence", "bic"), [], "no column 'log_evidence'"),
        (EVIDENCE, ["--family", "a,b"], "needs a name"),
        (EVIDENCE, ["--between-groups", "site"], "no column 'site'"),
        (EVIDENCE, ["--between-groups", "a", "--between-conditions", "b"], "one at a time"),
    ],
)
def test_invalid_input_keeps_the_existing_output(run_group, text, options, message):
    Path("group.csv").write_text("earlier")
    assert re.search(message, run_group(text, *options, status=2))
    assert Path("group.csv").read_text() == "earlier"


@pytest.mark.parametrize("name", ["group.csv", "group_attributions.csv"])
def test_input_file_is_never_overwritten(run_group, name):
    assert "is an input of this run" in run_group(EVIDENCE, name=name, status=2)
    assert Path(name).read_text() == EVIDENCE


def test_loading_the_command_loads_no_numerical_library():
    script = "import sys, trialwise.cli.group; print({'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
