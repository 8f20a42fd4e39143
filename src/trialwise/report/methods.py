"""The methods paragraph of a report."""

import platform
from importlib.metadata import version

from trialwise.data.cells import format_values
from trialwise.models.likelihood import CLOCK_PHRASE, OMISSION_PHRASE, TRUNCATION_PHRASE, WITHHELD_PHRASE
from trialwise.report.contents import ReportContents
from trialwise.report.findings import format_count

_ENGINE_DESCRIPTIONS = {
    "grid": "a grid filter over the latent trajectories and importance sampling over the static parameters",
    "laplace": "importance sampling around a Laplace approximation",
    "hmm": "the forward algorithm over the hidden states and importance sampling over the static parameters",
    "particle": "a particle method over the latent trajectories and importance sampling over the static "
    "parameters",
    "gaussian": "a Gaussian approximation of the trajectories, corrected by particle filters, and importance "
    "sampling over the static parameters",
    "neural": "neural networks trained on simulations",
}
_RECORDING_DESCRIPTIONS = {
    OMISSION_PHRASE: "Missed trials were modelled as a mixture of random omissions, at an inferred rate, and "
    "times censored at the subject's slowest response.",
    CLOCK_PHRASE: "Times recorded on a coarse clock were scored as intervals of one tick.",
    WITHHELD_PHRASE: "A withheld response had the probability that no go response occurred by the deadline.",
    TRUNCATION_PHRASE: "The likelihood was conditioned on a response time inside the range that the data "
    "were trimmed to.",
}


def format_methods_paragraph(contents: ReportContents) -> str:
    """Describe the models, inference and checks, in a paragraph for a paper's methods section."""
    provenance = contents.methods[0].provenance
    options = contents.methods[0].options
    evidence = contents.evidence
    names = [method.record.model for method in contents.methods]
    trials = format_count(contents.data_summary["trials"].sum(), "trial")
    subjects = format_count(len(contents.data_summary), "subject")
    sentences = [
        f"We fitted {format_count(len(names), 'model')} ({format_values(names, 30)}) to {trials} from "
        f"{subjects}, with trialwise {provenance.version} and the random seed {provenance.seed}."
    ]
    for engine, models in evidence.groupby("engine", sort=False)["model"]:
        scope = f" for {format_values(models.unique(), 30)}" if evidence["engine"].nunique() > 1 else ""
        sentences.append(f"Inference{scope} used {_ENGINE_DESCRIPTIONS.get(str(engine), engine)}.")
    if evidence["error"].notna().any():
        max_error = evidence["error"].max()
        sentences.append(
            f"The numerical standard error of a log marginal likelihood was at most {max_error:.2f}."
        )
    sentences.append(f"Each fit kept {options.draws:,} posterior draws.")
    lapse_models = [
        method.record.model for method in contents.methods if method.bound and method.bound.has_lapses
    ]
    if lapse_models:
        scope = "every model" if lapse_models == names else format_values(lapse_models, 30)
        is_timed = any(method.bound and method.bound.model.observation.timed for method in contents.methods)
        times = ", at times from a heavy-tailed distribution" if is_timed else ""
        sentences.append(
            f"In {scope}, the likelihood included a proportion of lapses: random responses{times}."
        )
    sentences += [
        sentence
        for phrase, sentence in _RECORDING_DESCRIPTIONS.items()
        if any(phrase in key for key in contents.likelihood_keys)
    ]
    if any(method.follows_time_scale for method in contents.methods):
        if provenance.time_scale_given:
            scale = f"a typical response time of {provenance.time_scale:.3g} s"
        elif contents.population is None:
            scale = "each subject's median response time"
        else:
            scale = "the study's median response time"
        sentences.append(f"Default priors were scaled to {scale}.")
    if contents.population is not None:
        sentences.append(
            f"{contents.population.describe_method()} Trajectories and parameters come from the pooled fits; "
            "each subject's marginal likelihood, permutation test and forecasts come from that subject alone."
        )
    if contents.group is not None:
        sentences.append(
            "Models had equal prior probabilities, and were compared across subjects by random-effects model "
            "selection (Stephan et al., 2009; Rigoux et al., 2014)."
        )
    if contents.can_change and contents.change["changed"].notna().any():
        sentences.append(
            "Change over trials was assessed by a permutation test of each subject's most probable "
            "time-varying model. The criterion was a Bayes factor above 150 for the observed trial order "
            "against permuted orders, beyond the numerical error and the variation between permutations. "
            "Trials were permuted in short segments within the modelled blocked conditions, and kept their "
            "covariates and trial history."
        )
    if contents.predictions is not None:
        fits = (
            "fits"
            if all(method.record.has_evidence for method in contents.methods)
            else "likelihood-based fits"
        )
        sentences.append(f"{contents.forecast_title}, came from {fits} to the earlier trials alone.")
    return " ".join(sentences)


def format_library_versions() -> str:
    """List the versions of trialwise, its numerical libraries and Python."""
    libraries = ("trialwise", "numpy", "scipy", "numba", "pandas", "matplotlib")
    return ", ".join(
        [*(f"{name} {version(name)}" for name in libraries), f"Python {platform.python_version()}"]
    )
