"""Run docs/tutorial.md, and compare every number that it shows with the result."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
CODE_BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```$", PAGE, re.M | re.S)
# A comment before each Markdown table names its file, and each numeric column's absolute tolerance.
TABLES = re.findall(r"^<!-- (\S+\.csv): (.*?) -->\n\n((?:\|[^\n]*\n)+)", PAGE, re.M)
NUMBER_PATTERN = r"(?<![\w.])\d+\.\d+"


def build_script():
    """Return the page as one Python script. A block that starts with `# NAME.py` is saved as that file."""
    statements = ["import pathlib, subprocess"]
    for language, code in CODE_BLOCKS:
        if match := re.match(r"# (\w+\.py)\n", code):
            statements.append(f"pathlib.Path({match[1]!r}).write_text({code!r})")
        elif language == "python":
            statements.append(code)
        elif language == "bash":
            statements.append(f"subprocess.run(['bash', '-ec', {code!r}], check=True)")
    return "\n".join(statements)


def parse_markdown_table(text):
    lines = ["|".join(map(str.strip, line.split("|")[1:-1])) for line in text.splitlines()]
    return pd.read_csv(io.StringIO("\n".join([lines[0], *lines[2:]]).replace("`", "")), sep="|")


def assert_tables_match(directory):
    for file_name, tolerance_text, markdown in TABLES:
        tolerances = {name: float(value) for name, value in map(str.split, tolerance_text.split(", "))}
        documented = parse_markdown_table(markdown)
        keys = [name for name in documented if name not in tolerances]
        computed = documented[keys].merge(
            pd.read_csv(directory / file_name), how="left", validate="1:1", indicator=True
        )
        assert (computed["_merge"] == "both").all(), file_name
        for name, tolerance in tolerances.items():
            expected = pytest.approx(documented[name].tolist(), abs=tolerance, nan_ok=True)
            assert computed[name].tolist() == expected, f"{file_name}, column {name}"


def assert_text_blocks_match(directory, stdout):
    """The text blocks show the raw file and the table of `check`, which are exact."""
    text = stdout + (directory / "dots.csv").read_text(encoding="utf-8")
    lines = [line.split() for line in text.splitlines()]
    documented = [line for language, code in CODE_BLOCKS if language == "text" for line in code.splitlines()]
    assert [line for line in documented if line != "..." and line.split() not in lines] == []


@pytest.mark.docs
def test_tutorial_output_matches_the_page(tmp_path):
    (tmp_path / "page.py").write_text(build_script(), encoding="utf-8")
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": search_path, "MPLBACKEND": "agg", "LOKY_MAX_CPU_COUNT": "1"}
    process = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert_text_blocks_match(tmp_path, process.stdout)
    assert_tables_match(tmp_path)
    assert len(pd.read_csv(tmp_path / "estimates.csv")) == len(pd.read_csv(tmp_path / "dots.csv"))


def test_every_table_names_its_file():
    assert len(TABLES) == len(re.findall(r"^\|---", PAGE, re.M)) > 0


def test_results_paragraph_quotes_the_tables():
    quoted = set(re.findall(NUMBER_PATTERN, "".join(re.findall(r"^> .*\n", PAGE, re.M))))
    tabulated = set(re.findall(NUMBER_PATTERN, "".join(markdown for *_, markdown in TABLES)))
    assert quoted and quoted <= tabulated
