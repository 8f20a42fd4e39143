"""Validation of a tidy evidence table, and its conversion to a (model, subject) matrix."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.errors import InputError


@dataclass(frozen=True)
class EvidenceMatrix:
    """Log evidence as `values[model, subject]`, with both in order of first appearance.

    `is_absolute` is false if some subject had only probabilities, which fix the values up to a constant.
    """

    models: pd.Index
    subjects: pd.Index
    values: Array
    is_absolute: bool


def build_evidence_matrix(table: pd.DataFrame) -> EvidenceMatrix:
    """Convert a table with the columns subject, model, and log_evidence or probability.

    Raises `InputError` unless each subject has one valid value per model, all scored on the same data.
    """
    subject_codes, subjects = encode_label_column(table, "subject")
    model_codes, models = encode_label_column(table, "model")
    if "log_evidence" not in table and "probability" not in table:
        raise _build_missing_column_error(table, "log_evidence")
    if len(models) < 2:
        raise InputError(f"The evidence has only model '{models[0]}'. A comparison needs at least two.")
    _raise_for_invalid_rows(
        table,
        pd.Index(subject_codes * len(models) + model_codes).duplicated(),
        "has duplicate rows. Keep one; if they are parts of the data, sum them or compare between conditions",
    )
    incomplete_subjects = np.flatnonzero(np.bincount(subject_codes) < len(models))
    if incomplete_subjects.size:
        missing_model = models.delete(model_codes[subject_codes == incomplete_subjects[0]])[0]
        raise InputError(
            f"Subject '{subjects[incomplete_subjects[0]]}' has no row for model '{missing_model}' "
            f"({incomplete_subjects.size} of {len(subjects)} subjects have missing rows). Every subject "
            "needs every model: fit it, or leave out the subject or the model."
        )
    row_indices = np.empty((len(models), len(subjects)), dtype=int)
    row_indices[model_codes, subject_codes] = np.arange(len(table))
    values, is_absolute = _read_log_evidence(table, subject_codes)
    is_impossible = np.isneginf(values[row_indices]).all(axis=0)
    if is_impossible.any():
        raise InputError(
            f"Subject '{subjects[is_impossible.argmax()]}' has probability 0 for every model. "
            "Include the model that has the probability, or leave out the subject."
        )
    if "scored" in table:
        likelihood_codes = pd.factorize(table["scored"])[0][row_indices]
        mismatches = np.argwhere(likelihood_codes != likelihood_codes[0])
        if len(mismatches):
            model_index, subject_index = mismatches[0]
            raise InputError(
                f"For subject '{subjects[subject_index]}', models '{models[0]}' and '{models[model_index]}' "
                "were scored on different data (column 'scored'): other rows, variables or censoring. "
                "Evidence is the probability of the data, so theirs cannot be ranked. Compare only models of "
                "the same trials and variables."
            )
    return EvidenceMatrix(models, subjects, values[row_indices], is_absolute)


def encode_label_column(table: pd.DataFrame, column: str) -> tuple[Array, pd.Index]:
    """Return each row's code in `column`, and the labels in order of first appearance."""
    if column not in table:
        raise _build_missing_column_error(table, column)
    if table.empty:
        raise InputError("The evidence has no rows. It needs one for each subject and model.")
    is_empty = _is_empty(table[column])
    if is_empty.any():
        row = is_empty.argmax()
        subject_note = "" if column == "subject" else f" (subject '{table['subject'].iloc[row]}')"
        raise InputError(
            f"Column '{column}' is empty in data row {row + 1}{subject_note}. Fill it or drop the row."
        )
    codes, names = pd.factorize(table[column].to_numpy())
    return codes, pd.Index(names)


def _read_log_evidence(table: pd.DataFrame, subject_codes: Array) -> tuple[Array, bool]:
    """Each row's log evidence, or its log probability if the subject has no log evidence at all."""
    evidence = _read_numeric_column(table, "log_evidence")
    probability = _read_numeric_column(table, "probability")
    _raise_for_invalid_rows(
        table, np.isinf(evidence), "has a log_evidence that is not finite. Fit it again or leave it out"
    )
    has_evidence = ~np.isnan(evidence)
    _raise_for_invalid_rows(
        table,
        ~has_evidence & np.isnan(probability),
        "has a missing log_evidence (empty or NaN). Fit it again, or leave out the subject or the model",
    )
    _raise_for_invalid_rows(
        table,
        ~has_evidence & (np.bincount(subject_codes, has_evidence) > 0)[subject_codes],
        "has only a probability, while other models of this subject have a log_evidence. The two scales "
        "cannot be mixed: fit all of a subject's models with engines of one kind",
    )
    _raise_for_invalid_rows(
        table,
        ~has_evidence & ((probability < 0) | (probability > 1)),
        "has a probability outside 0 to 1. Logarithms belong in the column log_evidence",
    )
    with np.errstate(divide="ignore"):
        evidence[~has_evidence] = np.log(probability[~has_evidence])
    return evidence, bool(has_evidence.all())


def _read_numeric_column(table: pd.DataFrame, column: str) -> Array:
    if column not in table:
        return np.full(len(table), np.nan)
    numbers = pd.to_numeric(table[column], errors="coerce").to_numpy(dtype=float, na_value=np.nan, copy=True)
    is_unparsable = np.isnan(numbers) & ~_is_empty(table[column]) & ~table[column].isin(["NA", "NaN", "nan"])
    text = table[column].iloc[is_unparsable.argmax()]
    _raise_for_invalid_rows(
        table, is_unparsable.to_numpy(), f"has {column} '{text}', which is not a number. Correct the cell"
    )
    return numbers


def _is_empty(column: pd.Series) -> Array:
    return (column.isna() | column.isin([""])).to_numpy()


def _build_missing_column_error(table: pd.DataFrame, column: str) -> InputError:
    available = ", ".join(map(str, table.columns))
    return InputError(
        f"The evidence has no column '{column}'. Its columns are: {available}. Rename or add one."
    )


def _raise_for_invalid_rows(table: pd.DataFrame, is_invalid: Array, problem: str) -> None:
    if is_invalid.any():
        subject, model = (table[column].iloc[is_invalid.argmax()] for column in ("subject", "model"))
        count_note = f" This affects {is_invalid.sum()} rows." if is_invalid.sum() > 1 else ""
        raise InputError(f"Subject '{subject}', model '{model}' {problem}.{count_note}")
