import shlex

import pytest

from trialwise.cli import main


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """A function that runs a command line in `tmp_path`, checks its exit status, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(shlex.split(command) if isinstance(command, str) else command)
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output

    return run_command
