"""No result comes from code other than the installed source."""

import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import loky
import pytest

from trialwise.errors import FitError
from trialwise.execution import local_pool
from trialwise.execution.workers import TaskRunner
from trialwise.kernel_cache import _find_imports
from trialwise.source_version import PACKAGE_DIRECTORY, get_source_version

HELPER = """
import numba
from trialwise.engines.constant import SCALE

@numba.njit(cache=True)
def scale(x):
    return SCALE * x
"""
KERNEL = """
import numba
from {helper} import scale

@numba.njit(cache=True)
def kernel(x):
    return scale(x) + 1
"""
REPORT = "from {} import kernel; print(kernel(10), len(kernel.stats.cache_hits))"


@pytest.fixture
def package_copy(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "*.npz")
    directory = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "trialwise", ignore=ignored)
    (directory / "engines/constant.py").write_text("SCALE = 2\n")
    (directory / "engines/helper.py").write_text(HELPER)
    (directory / "engines/probe.py").write_text(KERNEL.format(helper="trialwise.engines.helper"))
    return directory


def make_environment(directory, **variables):
    environment = os.environ | {"PYTHONPATH": str(directory), "PYTHONDONTWRITEBYTECODE": "1"}
    environment.pop("NUMBA_CACHE_DIR", None)
    return environment | variables


def run_python(code, directory, **variables):
    environment = make_environment(directory, **variables)
    process = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=directory, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.strip()


def test_kernel_is_recompiled_only_after_a_dependency_changes(package_copy, tmp_path):
    code = REPORT.format("trialwise.engines.probe")
    assert run_python(code, tmp_path) == "21 0"
    (package_copy / "cli/fit.py").write_text("# unrelated\n")
    assert run_python(code, tmp_path) == "21 1"
    (package_copy / "engines/constant.py").write_text("SCALE = 3\n")
    assert run_python(code, tmp_path) == "31 0"


def test_user_kernel_is_recompiled_after_an_upgrade_or_an_edit(package_copy, tmp_path):
    (tmp_path / "lab_helper.py").write_text("from trialwise.engines.helper import scale\n")
    (tmp_path / "learner.py").write_text(KERNEL.format(helper="lab_helper"))
    code = REPORT.format("learner")
    assert run_python(code, tmp_path) == "21 0"
    (package_copy / "engines/constant.py").write_text("SCALE = 3\n")
    assert run_python(code, tmp_path) == "31 0"
    # The edit comes while the old helper is loaded, and must not put old code under the new digest.
    edited = HELPER.replace("SCALE * x", "-x")
    edit = f"import learner, importlib, pathlib; pathlib.Path('lab_helper.py').write_text({edited!r}); "
    assert run_python(edit + "importlib.reload(learner); " + code, tmp_path) == "31 1"
    assert run_python(code, tmp_path) == "-9 0"


def test_cached_kernel_in_a_model_file_runs_twice(tmp_path):
    (tmp_path / "model.py").write_text("import numba\nkernel = numba.njit(cache=True)(lambda x: [x] * 2)\n")
    code = "import runpy, trialwise.models.resolution; print(runpy.run_path('model.py')['kernel'](1))"
    for _ in range(2):
        assert run_python(code, tmp_path, PYTHONPATH=str(PACKAGE_DIRECTORY.parent)) == "[1, 1]"


def test_every_module_with_cached_kernels_installs_the_locator():
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if "(cache=True" in path.read_text("utf-8")]
    assert paths
    for path in paths:
        subpackage = PACKAGE_DIRECTORY / path.relative_to(PACKAGE_DIRECTORY).parts[0]
        entry_point = subpackage / "__init__.py" if subpackage.is_dir() else path
        assert "\ninstall_cache_locator()" in entry_point.read_text("utf-8"), path


@pytest.mark.skipif(os.name != "posix", reason="redirects the home directory")
def test_kernels_and_figures_need_no_writable_cache_directory(package_copy, tmp_path):
    # A file in a directory's position blocks even the superuser.
    (blocked := package_copy / "engines/__pycache__").touch()
    variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MPLCONFIGDIR"], str(blocked))
    code = "import trialwise.plots.style; " + REPORT.format("trialwise.engines.probe")
    assert run_python(code, tmp_path, **variables) == "21 0"


def test_source_version_ignores_line_endings(package_copy, tmp_path):
    code = "from trialwise.source_version import get_source_version; print(get_source_version())"
    expected = run_python(code, tmp_path)
    (package_copy / "engines/constant.py").write_bytes(b"SCALE = 2\r\n")
    assert run_python(code, tmp_path) == expected != get_source_version()


@pytest.mark.skipif(loky.cpu_count() < 2, reason="needs two cores")
def test_local_workers_refuse_source_that_changed_after_import(monkeypatch):
    monkeypatch.setattr(local_pool, "get_source_version", lambda: "0.1.0+earlier")
    with TaskRunner(2) as workers, pytest.raises(FitError, match="Restart Python"):
        list(workers.map(abs, range(2), 2, ""))


@pytest.fixture
def cluster():
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **loopback) as cluster:
        yield cluster


@contextmanager
def start_dask_worker(cluster, source_directory):
    command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
    command += ["--no-nanny", "--nthreads=1", "--host=127.0.0.1"]
    command += ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    with subprocess.Popen(
        command, env=make_environment(source_directory), stderr=subprocess.DEVNULL
    ) as process:
        try:
            cluster.wait_for_workers(1, timeout=120)
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_dask_worker_with_other_source_is_refused(cluster, package_copy, tmp_path, is_earlier_release):
    if is_earlier_release:
        (package_copy / "source_version.py").unlink()
    with TaskRunner(scheduler=cluster.scheduler_address) as connected, start_dask_worker(cluster, tmp_path):
        with pytest.raises(FitError, match="other source code"):  # it joined after the run had connected
            list(connected.map(os.mkdir, [tmp_path / "ran"], 1, ""))
        with (
            pytest.raises(FitError, match="other source code"),
            TaskRunner(scheduler=cluster.scheduler_address),
        ):
            pass
    assert not (tmp_path / "ran").exists()


def test_run_says_that_all_workers_have_gone_and_resumes_with_new_ones(cluster, capsys):
    results, errors = [], ""
    with TaskRunner(scheduler=cluster.scheduler_address, show_progress=False) as workers:
        with start_dask_worker(cluster, PACKAGE_DIRECTORY.parent):
            while not workers._pool._thread_count:
                assert list(workers.map(abs, [-1], 1, "")) == [(-1, 1)]
        thread = threading.Thread(target=lambda: results.extend(workers.map(abs, [-2], 1, "")), daemon=True)
        thread.start()
        deadline = time.monotonic() + 60
        while "All workers have gone" not in (errors := errors + capsys.readouterr().err):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        with start_dask_worker(cluster, PACKAGE_DIRECTORY.parent):
            thread.join(60)
    assert results == [(-2, 2)]


def test_imports_of_every_module_precede_its_first_definition():
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        assert _find_imports(source, "trialwise") == _find_imports(source, "other"), path
