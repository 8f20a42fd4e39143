"""Recognising the output of release 0.1.0, which kept no ledger, by its contents.

The patterns describe that release, and do not follow later changes to the tables.
"""

import csv
import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path

_MANIFEST_FILES = {"study": "study.json", "validation": "validation.json"}
_FREQUENCY_COLUMNS = "count,frequency,exceedance,protected_exceedance"
_GROUP_MODEL_COLUMNS = f"model,{_FREQUENCY_COLUMNS},summed_log_evidence,log10_bayes_factor,omnibus_risk"
_SUMMARY_COLUMNS = r"parameter,mean,sd,median(,q\d+)+"
_CONFUSION_COLUMNS = "model,chosen,count,share,low,high,mean_probability,share_of_wins"
_CALIBRATION_ERROR_COLUMNS = "model,datasets,ece,ece_by_chance,p_value"
_SENSITIVITY_KEY_COLUMNS = "subject,model,factor"

# For each owner, regular expressions for a table's file name and for its header.
_HEADER_PATTERNS = {
    "study": {
        "evidence": "subject,model,log_evidence,error,probability,engine,flags,scored"
        "(,probability_sd,log10_bayes_factor,log10_bayes_factor_sd)?(,free_energy)?(,file)?",
        "parameters": f"subject,model,{_SUMMARY_COLUMNS}(,file)?",
        "trajectories": f"subject,model,row,trial,{_SUMMARY_COLUMNS},filtered,predicted(,file)?",
        "correlations": "subject,model,parameter,other_parameter,correlation",
        "group": _GROUP_MODEL_COLUMNS,
        "population": "model,parameter,mean,sd,q05,q95,p_positive,kind,of",
        "population_evidence": "model,log_evidence,error,unpooled,subjects,flags",
        "change": "subject,model,log_bayes_factor,changed,error,shuffles",
        "predictions": "subject,model,row,trial,log_density,rt_median,rt_q05,rt_q95,p_correct,ahead"
        r"(,\w+_observed|,p_\w+)*,pit(,file)?",
        "cues": "subject,model,cue,trials,log_evidence,error(,free_energy)?",
        "cue_agreement": "model,parameter,scale,cue,other_cue,subjects,correlation,within_sd,between_sd,"
        "consistent",
        "simulated": "subject,trial,rt,correct,drift,threshold,nondecision",
    },
    "validation": {
        "recovery_estimates": "model,dataset,parameter,quantity,truth,mean,sd,q05,q95,rank",
        "recovery_paths": "model,dataset,parameter,rmse,correlation,coverage",
        "recovery_evidence": "model,dataset,fitted,log_evidence,error,probability,engine,flags",
        "recovery_failures": "model,dataset,message",
        "recovery": "model,parameter,quantity,datasets,correlation,bias,rmse,coverage,coverage_error",
        "calibration": "model,parameter,quantity,datasets,mean_rank,p_value,level,calibrated",
        "calibration_ecdf": "model,parameter,quantity,rank,ecdf,lower,upper",
        "confusion": _CONFUSION_COLUMNS,
        "reliability": "model,low,high,datasets,probability,frequency",
        "calibration_error": _CALIBRATION_ERROR_COLUMNS,
    },
    "network": {
        "recovery": "model,parameter,datasets,rmse,prior_sd,coverage,coverage_error",
        "exact": "model,parameter,datasets,rmse,exact_rmse,distance",
        "confusion": _CONFUSION_COLUMNS,
        "calibration": _CALIBRATION_ERROR_COLUMNS,
    },
    "sensitivity": {
        "sensitivity_evidence": f"{_SENSITIVITY_KEY_COLUMNS},log_evidence,error,probability,method",
        "sensitivity_ranking": "factor,model,best_for,mean_probability,mean_log_evidence",
        "sensitivity_parameters": f"{_SENSITIVITY_KEY_COLUMNS},parameter,kind,mean,sd,q05,q95,shift",
        "sensitivity_priors": f"{_SENSITIVITY_KEY_COLUMNS},parameter,prior,changed",
    },
    "group": {
        ".*_attributions": "(condition,|group,)?subject,model,probability",
        ".*_families": f"(condition,|group,)?family,{_FREQUENCY_COLUMNS}",
        ".*_between": f"hypothesis,({_FREQUENCY_COLUMNS},omnibus_risk|probability,log10_bayes_factor)",
        ".*": f"(condition,|group,)?{_GROUP_MODEL_COLUMNS}",
    },
}
_FIGURE_PATTERNS = {
    "study": ("pictures/*.png", "pictures/observer/*.png", "cue_agreement.png"),
    "validation": ("recovery__*.png", "calibration__*.png", "confusion.png"),
    "sensitivity": ("sensitivity.png",),
}
# 8-bit RGB, no metadata chunk between IHDR and IDAT, and the zlib header of compression level 2.
_PNG_HEADER_PATTERN = re.compile(rb"\x89PNG\r\n\x1a\n.{4}IHDR.{8}\x08\x02\0\0\0.{8}IDAT\x78\x5e", re.DOTALL)
_REPORT_PATTERN = re.compile(
    rb"\s*<!DOCTYPE html>.{,500}<title>trialwise report</title>.*</html>\s*", re.DOTALL
)


def is_format_1_output(directory: Path, name: str, owner: str) -> bool:
    """Return whether the file `name` has the form that release 0.1.0 gave this output of `owner`."""
    if owner in _MANIFEST_FILES and not _has_format_1_manifest(directory, owner):
        return False
    path = directory / name
    with suppress(OSError, ValueError, KeyError, csv.Error, zipfile.BadZipFile):
        if any(Path(name).full_match(pattern) for pattern in _FIGURE_PATTERNS.get(owner, ())):
            return bool(_PNG_HEADER_PATTERN.match(path.read_bytes()))
        if (owner, name) == ("study", "report.html"):
            return bool(_REPORT_PATTERN.fullmatch(path.read_bytes()))
        if owner == "network" and path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return b'{"version": 1, "layout": ' in archive.read("about.npy")
        headers = [
            header
            for stem, header in _HEADER_PATTERNS.get(owner, {}).items()
            if re.fullmatch(stem, path.stem)
        ]
        return bool(headers) and _is_table(path, "|".join(headers))
    return False


def find_format_1_outputs(directory: Path, owner: str) -> list[str]:
    """Return the names of the outputs that are recognised only while their manifest has format 1."""
    if owner not in _MANIFEST_FILES or not _has_format_1_manifest(directory, owner):
        return []
    patterns = ["report.html", *_FIGURE_PATTERNS[owner], *(f"{stem}.csv" for stem in _HEADER_PATTERNS[owner])]
    names = [
        path.relative_to(directory).as_posix() for pattern in patterns for path in directory.glob(pattern)
    ]
    return [name for name in names if is_format_1_output(directory, name, owner)]


def _has_format_1_manifest(directory: Path, owner: str) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads((directory / _MANIFEST_FILES[owner]).read_bytes())["trialwise_format"] == 1
    return False


def _is_table(path: Path, header_pattern: str) -> bool:
    """A spreadsheet or R that saves the table again changes its header, quotes or line endings."""
    with path.open(encoding="utf-8", newline="") as file:
        header = file.readline()
        if not re.fullmatch(f"({header_pattern})\n", header):
            return False
        return all(len(row) == header.count(",") + 1 for row in csv.reader(file))
