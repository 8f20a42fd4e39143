"""The manual, the docstrings and the help document every flag, public name and preset."""

import inspect
import re
from annotationlib import Format
from pathlib import Path

import griffe
import pytest

import trialwise as tw
from trialwise.cli.options import PRESETS_HELP
from trialwise.models.presets import PRESETS
from trialwise.results.flags import REMEDIES

ROOT = Path(__file__).parents[1]
# Flags that are not a `Flag`: a missing fit's row of the evidence, and the group comparison's own.
OTHER_FLAGS = {"failed", "weak-evidence"}
RESULT_CLASS_PATHS = [
    "trialwise.Trials",
    "trialwise.Study",
    "trialwise.Fit",
    "trialwise.Sensitivity",
    "trialwise.Validation",
    "trialwise.study.check_result.Check",
    "trialwise.study.check_result.Forecast",
    "trialwise.validation.network_assessment.Assessment",
    "trialwise.workflows.variational_laplace.VariationalFit",
    "trialwise.analysis.group.GroupComparison",
    "trialwise.analysis.group.ConditionComparison",
    "trialwise.analysis.group.BetweenGroupComparison",
]


def read_page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def find_matches(pattern, text):
    return set(re.findall(pattern, text, re.M))


def read_reference_options():
    """Return the mkdocstrings options of each object in the reference, by its import path."""
    return dict(re.findall(r"^::: (\S+)(?:\n +options: (.*))?", read_page("reference"), re.M))


@pytest.fixture(scope="module")
def package():
    """The source as mkdocstrings parses it."""
    extensions = griffe.load_extensions(ROOT / "docs" / "griffe_extensions.py")
    return griffe.load("trialwise", search_paths=[ROOT / "src"], extensions=extensions)


def get_object(package, path):
    return package[path.removeprefix("trialwise.")]


def find_documented_names(documented_object):
    """Return the names that a docstring has in backticks, or lists under Parameters or Attributes."""
    docstring = documented_object.docstring.value if documented_object.docstring else ""
    entries = find_matches(r"^\**(\w+(?:, \w+)*)(?: : .*)?$", docstring)
    return find_matches(r"`(\w+)`", docstring) | {name for entry in entries for name in entry.split(", ")}


def test_every_flag_has_a_row_and_a_section():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    assert find_matches(r'\b(?:Flag|DataWarning)\(\s*"([^"]+)"', source) == REMEDIES.keys()
    assert find_matches(r'"flags": "([\w-]+)"', source) <= OTHER_FLAGS | REMEDIES.keys()
    assert find_matches(r"^### (.+)$", read_page("flags")) == OTHER_FLAGS | REMEDIES.keys()
    assert find_matches(r"^\| \[`(.+?)`\]", read_page("flags")) == OTHER_FLAGS | REMEDIES.keys()


def test_every_public_name_is_in_the_reference(package):
    expected_paths = {f"trialwise.{name}" for name in tw.__all__ if not name.startswith("_")}
    assert expected_paths - read_reference_options().keys() == set()
    assert [path for path in read_reference_options() if not get_object(package, path).docstring] == []


def test_reference_shows_the_runtime_signatures(package):
    names = [name for name in tw.__all__ if callable(getattr(tw, name)) and not name.endswith("Error")]
    shown = {name: [each.name for each in package[name].parameters if each.name != "self"] for name in names}
    signatures = {
        name: inspect.signature(getattr(tw, name), annotation_format=Format.STRING) for name in names
    }
    assert shown == {name: list(signature.parameters) for name, signature in signatures.items()}


def test_every_function_parameter_is_documented(package):
    objects = [get_object(package, path) for path in read_reference_options()]
    assert [
        f"{function.name}({parameter.name})"
        for function in objects
        if function.is_function
        for parameter in function.parameters
        if parameter.name not in find_documented_names(function)
    ] == []


@pytest.mark.parametrize("path", RESULT_CLASS_PATHS)
def test_every_member_of_a_result_is_documented(package, path):
    result_class = get_object(package, path)
    options = read_reference_options()[path]
    assert not result_class.inherited_members or "inherited_members: true" in options
    lineage = [result_class, *result_class.mro()]
    documented_names = {name for each_class in lineage for name in find_documented_names(each_class)} | {
        name for each_class in lineage for name, member in each_class.members.items() if member.docstring
    }
    public_names = {name for name in result_class.all_members if not name.startswith("_")}
    assert public_names - documented_names == set()


def test_every_preset_is_in_the_table_and_the_help():
    table = read_page("choosing-a-model").partition("## The presets")[2].partition("\n## ")[0]
    assert find_matches(r"^\| `([\w-]+)` \|", table) == PRESETS.keys()
    listed = [line[14:] for line in PRESETS_HELP.splitlines()]
    assert find_matches(r"[\w-]+", " ".join(listed)) == PRESETS.keys()
