"""Small simulated stand-ins for the public data sets that the manual reads, with the same column names."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import rdata

import trialwise as tw


def build_design(**levels):
    """Return a row for each combination of `levels`. The last column varies fastest."""
    return pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)


def sample_responses(rng, trial_count, drift=1.5, threshold=1.4):
    """Return the response times in seconds and the accuracies (0 or 1) of a diffusion process."""
    values = {"drift": drift, "threshold": threshold, "nondecision": 0.3}
    parameters = {name: np.full(trial_count, value, dtype=float) for name, value in values.items()}
    outcomes = tw.Diffusion().sample({}, parameters, rng)
    return outcomes["rt"].round(3), outcomes["response"].astype(int)


def simulate_colour(rng):
    table = build_design(id=[1, 6, 11], block=range(12), trial=range(12))
    speed, difficulty = table["block"] // 3 % 2, table["block"] % 4
    rt, correct = sample_responses(rng, len(table), 3 - 0.7 * difficulty, 1.6 - 0.6 * speed)
    is_right = rng.random(len(table)) < 0.5
    return table[["id"]].assign(
        tutorial=0,
        speed_condition=speed,
        difficulty=difficulty,
        rt=rt,
        resp=np.where(is_right == correct, "l", "a"),
        correct_response=np.where(is_right, "l", "a"),
        correct=correct,
    )


def simulate_lexical(rng):
    table = build_design(id=[1, 6], session=[1, 2], block=[1, 2, 3], trial=range(1, 31))
    table["stim_type"] = rng.integers(1, 5, len(table))
    drift = np.where(table["stim_type"].isin([1, 4]), 2.5, 1.2)
    table["rt"], table["acc"] = sample_responses(rng, len(table), drift, 1.9 - 0.2 * table["block"])
    return table


def simulate_cavanagh(rng):
    table = build_design(subj_idx=range(4), dbs=[1, 0], trial=range(50)).drop(columns="trial")
    table["stim"] = rng.choice(["LL", "WL", "WW"], len(table))
    table["conf"] = np.where(table["stim"] == "WL", "LC", "HC")
    table["theta"] = rng.standard_normal(len(table))
    table["rt"], table["response"] = sample_responses(rng, len(table), drift=0.6, threshold=2)
    return table


def simulate_stroop_retest(rng):
    table = build_design(subject=range(101, 105), session=[1, 2], block=[1], trial=range(1, 101))
    table["condition"] = rng.integers(3, size=len(table))
    table["rt"], table["correct"] = sample_responses(rng, len(table), 4 - 0.4 * table["condition"])
    return table


def simulate_bandit(rng):
    table = build_design(participant=[1], block_label=[1, 2, 3], trial_block=range(1, 31))
    table["cor_option"] = rng.choice([2, 4], len(table))
    table["inc_option"] = table["cor_option"] - 1
    table["f_cor"] = rng.normal(50, 5, len(table)).round()
    table["f_inc"] = rng.normal(40, 5, len(table)).round()
    table["rt"], table["accuracy"] = sample_responses(rng, len(table), table["trial_block"] / 15)
    return table


def simulate_three_choice(rng):
    table = build_design(subno=[1], block=[1, 2], time=range(1, 41))
    table["stimseq"] = rng.integers(1, 4, len(table))
    table["rt"], table["rew"] = sample_responses(rng, len(table), table["time"] / 20)
    wrong_key = (table["stimseq"] + rng.integers(2, size=len(table))) % 3 + 1
    table["choice"] = np.where(table["rew"], table["stimseq"], wrong_key)
    table.loc[[5, 47], ["choice", "rew", "rt"]] = -1
    return table


def simulate_rat(rng):
    table = build_design(session=[1, 2, 3], trial=range(60)).drop(columns="trial")
    table[["s1", "s2"]] = rng.standard_normal((len(table), 2))
    is_right = table["s1"] - table["s2"] > rng.logistic(size=len(table))
    is_right_correct = table["s1"] > table["s2"]
    history = {"s_avg": (table["s1"] + table["s2"]) / 2, "h": 2 * is_right_correct - 1, "c": 2 * is_right - 1}
    table = table.join(pd.DataFrame(history).shift(fill_value=0))
    return table.assign(choice=1 + is_right, correct=1 * (is_right == is_right_correct))


def simulate_hgf(rng):
    probabilities = np.repeat([0.9, 0.1, 0.7, 0.3], 40)
    outcomes, choices = rng.binomial(1, probabilities, (2, len(probabilities)))
    return pd.DataFrame({"outcome": outcomes, "choice": choices})


def simulate_prevalence(rng):
    table = build_design(sub=[1], tno=range(1, 121))
    is_present = rng.random(len(table)) < np.repeat([0.25, 0.5, 0.75], 40)
    rt, correct = sample_responses(rng, len(table))
    return table.assign(target=np.where(is_present, "Present", "Absent"), error=correct == 0, rt=rt)


def simulate_forstmann(rng):
    table = build_design(
        subjects=["as1t", "bd6t", "bl1t"], repeat=range(50), E=["speed", "neutral", "accuracy"]
    )
    rt, correct = sample_responses(rng, len(table), threshold=np.where(table["E"] == "speed", 0.9, 1.3))
    is_right = rng.random(len(table)) < 0.5
    table["S"], table["R"] = np.where([is_right, is_right == correct], "right", "left")
    factors = dict.fromkeys(["subjects", "E", "S", "R"], "category")
    return table.astype(factors).assign(rt=rt).query("rt <= 1.5").reset_index(drop=True)


def simulate_go_nogo(rng):
    table = build_design(participant=[1], repeat=range(40), condition=[0, 0, 0, 2])
    rt, is_go = sample_responses(rng, len(table), np.where(table["condition"] == 0, 3, -1.5))
    return table.assign(rt=np.where(is_go & (rt < 1.25), rt, np.nan))


def simulate_phase_transition(rng):
    payoff = np.tile([*range(1, 25), *range(24, 0, -1)], 3)
    is_guess = payoff < 10
    rt, correct = sample_responses(rng, len(payoff), np.where(is_guess, 0, 2.5), np.where(is_guess, 0.6, 1.5))
    return pd.DataFrame({"pacc": payoff, "rt": rt, "accumulator": 2 - correct})


def simulate_roitman(rng):
    table = build_design(monkey=[1], repeat=range(40), coh=[0.032, 0.128, 0.512])
    rt, correct = sample_responses(rng, len(table), 9 * table["coh"].to_numpy())
    return table.assign(rt=rt, correct=correct)


def simulate_conflict(rng):
    table = build_design(ID=[1], repeat=range(60), Cond=["comp", "incomp"])
    rt, correct = sample_responses(rng, len(table), np.where(table["Cond"] == "comp", 4, 3), 1.0)
    return table.assign(RT=rt, Error=1 - correct).astype({"Cond": "category"})


def simulate_coal_mining(rng):
    years = np.arange(1852, 1962)
    return pd.DataFrame({"year": years, "disasters": rng.poisson(np.where(years < 1890, 3, 1))})


def write_raw_exports(directory, rng):
    """Write one block of trials in the format of each experiment program. The first 10 are practice."""
    trial_count = 40
    rt, correct = sample_responses(rng, trial_count)
    milliseconds = np.rint(1000 * rt).astype(int)
    keys = np.where(correct, "left", "right")
    is_practice = np.arange(trial_count) < 10

    psychopy = {
        "practice_trials.thisN": np.where(is_practice, np.arange(trial_count), np.nan),
        "test_trials.thisN": np.where(is_practice, np.nan, np.cumsum(~is_practice) - 1),
        "respDots.keys": keys,
        "respDots.corr": correct,
        "respDots.rt": rt,
    }
    with_instruction_row = pd.DataFrame(psychopy).reindex(range(-1, trial_count)).assign(participant="s1")
    with_instruction_row.to_csv(directory / "psychopy_dots.csv", index=False, na_rep="NA")

    jspsych = {
        "rt": milliseconds,
        "response": keys,
        "correct": correct == 1,
        "iat_type": np.where(is_practice, "practice", "test"),
        "trial_type": "iat-html",
        "trial_index": np.arange(trial_count),
        "time_elapsed": np.cumsum(milliseconds + 500),
    }
    records = pd.DataFrame(jspsych).to_dict("records")
    (directory / "jspsych_iat.json").write_text(json.dumps(records), encoding="utf-8")

    opensesame = {
        "correct": correct,
        "practice": np.where(is_practice, "yes", "no"),
        "response": keys,
        "response_time": milliseconds,
        "subject_nr": 1,
    }
    pd.DataFrame(opensesame).to_csv(directory / "opensesame_lexical.csv", index=False)

    rows = "".join(f"\t{response}\t{time}\n" for response, time in zip(correct, rt, strict=True))
    (directory / "fastdm.dat").write_text(f"# RESPONSE TIME\n{rows}", encoding="utf-8")

    bids = {
        "onset": 10 * np.arange(trial_count),
        "duration": 2,
        "trial_type": np.where(correct, "congruent_correct", "congruent_incorrect"),
        "ResponseTime": milliseconds,
    }
    pd.DataFrame(bids).to_csv(directory / "sub-01_task-flankertask_run-01_events.tsv", sep="\t", index=False)


def write_simulated_data(directory: Path):
    """Write every stand-in under `directory`, at the relative path of its public data set."""
    simulators = {
        "bandit.csv": simulate_bandit,
        "cavanagh.csv": simulate_cavanagh,
        "coal_mining.csv": simulate_coal_mining,
        "colour.csv": simulate_colour,
        "hgf.csv": simulate_hgf,
        "lexical.csv": simulate_lexical,
        "phase_transition/dutilh_2010_subject_A.csv": simulate_phase_transition,
        "prevalence.csv": simulate_prevalence,
        "rat.csv": simulate_rat,
        "stroop_retest.csv": simulate_stroop_retest,
        "roitman.csv": simulate_roitman,
        "three_choice.csv": simulate_three_choice,
    }
    (directory / "phase_transition").mkdir()
    (directory / "raw").mkdir()
    for name, simulate in simulators.items():
        simulate(np.random.default_rng(0)).to_csv(directory / name, index=False)
    r_simulators = {
        "forstmann.rda": simulate_forstmann,
        "go_nogo.RData": simulate_go_nogo,
        "ulrich_flanker.rda": simulate_conflict,
        "ulrich_simon.rda": simulate_conflict,
    }
    for name, simulate in r_simulators.items():
        rdata.write_rda(directory / name, {"trials": simulate(np.random.default_rng(0))})
    write_raw_exports(directory / "raw", np.random.default_rng(0))
