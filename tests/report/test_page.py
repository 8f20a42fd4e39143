import html
import io
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import trialwise as tw
from trialwise.cli import main
from trialwise.report.images import encode_webp
from trialwise.report.page import MAX_REPORT_SUBJECTS
from trialwise.study.subject_checks import TOTAL_IMAGE_BYTE_BUDGET

SUBJECT = '<script>document.title="run"</script>'
LEVEL = '"><img src=missing.png>$\\bad$'
MODEL = "{{ 7 * 7 }}<b>"

# The report forbids scripts, so a parent page measures its DOM.
MEASUREMENT_PAGE = """<iframe src="report.html" width="1000" onload="
const page = this.contentDocument;
document.body.textContent = JSON.stringify({
  text: page.body.innerText,
  images: [...page.images].map(image => [image.naturalWidth, image.alt, image.src.slice(0, 15)]),
  active: page.querySelectorAll('script, b, iframe, object, a:not([href^=\\'#\\'])').length,
  broken_links: [...page.links].filter(link => !page.getElementById(link.hash.slice(1))).length,
  loaded: this.contentWindow.performance.getEntriesByType('resource').length,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
})"></iframe>"""


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    # The permutation test needs blocks much longer than its segments; the condition flag needs many blocks.
    design = pd.DataFrame(
        {"kind": np.tile(np.repeat([LEVEL, "b"], 40), 4), "word": [f"w{k}" for k in range(320)]}
    )
    truth = tw.Model(
        tw.Diffusion(), drift=tw.By("kind", {LEVEL: 3.5, "b": 0.3}), threshold=1.5, nondecision=0.3
    )
    table = tw.simulate(truth, 2, design=design).replace({"subject": {1: SUBJECT, 2: "x" * 300}})
    models = {MODEL: truth.replace(drift=tw.RandomWalk()), "stationary": truth.replace(drift=tw.Normal(2, 2))}
    directory = tmp_path_factory.mktemp("report")
    trials = tw.read(table, condition=["kind", "word"])
    tw.fit(
        trials, models, out=directory, seed=31, draws=50, pictures=False, report=False, jobs=1, progress=False
    )
    with pytest.raises(SystemExit) as exit_info:
        main(["report", str(directory), "--forecast", "5", "--jobs", "1"])
    assert exit_info.value.code == 0
    return directory


def run_chromium(output_directory, *arguments):
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    disabled_features = ("gpu", "quic", "background-networking", "component-update", "sync")
    command = [program, "--headless", "--no-first-run", f"--user-data-dir={output_directory / 'profile'}"]
    command += [f"--disable-{name}" for name in disabled_features]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    return subprocess.run(
        [*command, *arguments], capture_output=True, check=True, timeout=180
    ).stdout.decode()


def test_page_contains_findings_flags_and_methods(output_directory):
    page = (output_directory / "report.html").read_text(encoding="utf-8")
    text = html.unescape(re.sub(r"<[^>]*>", " ", page))
    for expected in (
        "Responses are coded by accuracy",
        "The parameters changed in both subjects",
        "The tested model omits kind",
        "a proportion of lapses",
        f"{MODEL} is the most probable model for both subjects",
        "Forecasts of the last 5 trials",
        "kind affects",
        "--formula",
        "'word' has 320 levels",
        "drift(t) ~ Normal(drift(t − 1), drift.sigma)",
        "drift.sigma ~ HalfNormal(0.",
        "threshold is the full separation",
        "Difference in drift (kind",
        "the random seed 31",
        f"trialwise {tw.__version__}",
    ):
        assert expected in text
    assert "<script" not in page
    assert page.count("<img") == 16
    assert not re.search(r"https?:|\bnan\b", re.sub(r'src="data:[^"]*"', "", page))
    assert len(pd.read_csv(output_directory / "predictions.csv")) == 2 * 2 * 5


def test_browser_renders_user_text_literally_and_fetches_nothing(output_directory):
    (output_directory / "probe.html").write_text(MEASUREMENT_PAGE)
    dom = run_chromium(
        output_directory,
        "--allow-file-access-from-files",
        "--dump-dom",
        (output_directory / "probe.html").as_uri(),
    )
    measurements = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert all(name in measurements["text"] for name in (SUBJECT, LEVEL, MODEL))
    assert len(measurements["images"]) == 16
    assert all(
        width > 500 and alt and source_prefix == "data:image/webp"
        for width, alt, source_prefix in measurements["images"]
    )
    assert [measurements[name] for name in ("active", "broken_links", "loaded", "overflow")] == [0, 0, 0, 0]


def test_page_prints_to_at_most_16_pdf_pages(output_directory):
    run_chromium(
        output_directory,
        f"--print-to-pdf={output_directory / 'report.pdf'}",
        (output_directory / "report.html").as_uri(),
    )
    assert 5 <= len(re.findall(rb"/Type /Page\b", (output_directory / "report.pdf").read_bytes())) <= 16


def test_image_fits_its_byte_budget_in_the_largest_report(output_directory):
    figure = tw.load(output_directory).plot(SUBJECT)
    assert 4 / 3 * TOTAL_IMAGE_BYTE_BUDGET < 15e6
    for max_bytes in TOTAL_IMAGE_BYTE_BUDGET // MAX_REPORT_SUBJECTS, 8000:
        assert len(image := encode_webp(figure, max_bytes)) <= max_bytes
        assert Image.open(io.BytesIO(image)).width > 400


def test_report_renders_for_unloaded_user_code_without_rts(tmp_path):
    (tmp_path / "custom.py").write_text(
        "import dataclasses, trialwise as tw\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Custom(tw.Gaussian): ...\n"
        "model = tw.Model(Custom())\n"
    )
    table = pd.DataFrame({"subject": 1, "y": np.random.default_rng(0).normal(size=30)})
    options = {"draws": 20, "pictures": False, "report": False, "shuffle": False, "jobs": 1}
    tw.fit(table, f"{tmp_path / 'custom.py'}:model", out=tmp_path / "out", **options)
    with pytest.warns(UserWarning, match="No shuffled control"):
        page = tw.load(tmp_path / "out").report().read_text(encoding="utf-8")
    assert "The permutation test was not run" in page
    assert "contains user code, so it was not simulated" in page
