"""Run every snippet of the manual: Python blocks, and shell blocks that begin with `trialwise`.

Snippets read the public data sets if `../shared/data` exists, and simulated stand-ins otherwise.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC_DATA_DIRECTORY = ROOT.parent / "shared" / "data"


def extract_script(page):
    """Return the snippets of `page` as one Python script, so that each sees earlier names and files."""
    blocks = re.findall(r"^```(python|bash)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)
    statements = []
    for language, code in blocks:
        if language == "python":
            statements.append(code)
        elif code.startswith("trialwise"):
            statements.append(f"__import__('subprocess').run(['bash', '-ec', {code!r}], check=True)\n")
    return "\n".join(statements)


# test_tutorial.py runs the tutorial, and also checks its printed numbers.
SNIPPET_PAGES = [page for page in PAGES if extract_script(page) and page.name != "tutorial.md"]


@pytest.mark.docs
@pytest.mark.parametrize("page", SNIPPET_PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, simulated_data_directory):
    data_directory = PUBLIC_DATA_DIRECTORY if PUBLIC_DATA_DIRECTORY.is_dir() else simulated_data_directory
    (tmp_path / "data").symlink_to(data_directory)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "page.py").write_text(extract_script(page), encoding="utf-8")
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": search_path, "MPLBACKEND": "agg"}
    process = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]


def test_every_data_file_in_a_snippet_has_a_stand_in(simulated_data_directory):
    names = {
        name for page in SNIPPET_PAGES for name in re.findall(r"\bdata/([\w./-]+)", extract_script(page))
    }
    stand_ins = simulated_data_directory.rglob("*.*")
    assert names == {path.relative_to(simulated_data_directory).as_posix() for path in stand_ins}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
