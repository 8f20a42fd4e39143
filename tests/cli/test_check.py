import shlex
from pathlib import Path

import pytest

STUDY = """participant,phase,latency,error
[b]x,practice,900,0
[b]x,practice,800,0
[b]x,main,400,0
[b]x,main,,1
[b]x,main,600,1
""" + "".join(f"y,main,{time},0\n" for time in (500, 700, 300, 500, 500))


@pytest.fixture
def check_text(run_command):
    def check_text(text, arguments=("my data.csv",), status=0):
        Path("my data.csv").write_text(text)
        output = run_command(["check", *arguments], status)
        return output.err if status else output.out

    return check_text


def test_suggested_command_reproduces_the_summary(check_text):
    output = check_text(STUDY)
    (command,) = (line for line in output.splitlines() if line.startswith("  trialwise check"))
    assert output.endswith(check_text(STUDY, shlex.split(command)[2:]))
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert "[b]x 3 1 0.500 0.400 0.500 0.600" in lines
    assert "y 5 0 1.000 0.300 0.500 0.700" in lines
    assert "my data.csv, subject [b]x: not selected by --where: 0-1" in lines
    assert "milliseconds" in output


def test_ambiguous_response_coding_lists_both_options(check_text):
    output = check_text("rt,bound\n0.5,1\n0.6,2\n")
    assert '--correct "bound == 1"  or  --correct "bound == 2"' in output
    assert "accuracy" not in output


def test_negative_rt_is_rejected_with_a_suggested_option(check_text):
    assert "--missing rt=-1" in check_text("rt,correct\n0.5,1\n-1,0\n", status=2)


def test_rows_sorted_by_rt_trigger_a_warning(check_text):
    assert "sorted by response time" in check_text("rt\n" + "".join(f"{300 + i}\n" for i in range(40)))
