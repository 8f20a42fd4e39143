from pathlib import Path

import pandas as pd


def test_design_file_supplies_columns_and_deadline(run_command):
    pd.DataFrame({"difficulty": ["easy", "hard"] * 20}).to_csv("design.csv", index=False)
    command = "validate --model stationary --formula 'drift ~ C(difficulty)' --datasets 3 --jobs 1"
    command += " --design design.csv --out out"
    assert run_command(f"{command} --deadline 1.5").out.startswith("3 data sets")
    assert pd.read_csv("out/recovery.csv")["parameter"].str.contains("difficulty").any()
    assert Path("out/calibration__stationary.png").exists()
    error = run_command(command, status=2).err
    assert "differs in its design" in error and "pass --overwrite to" in error


def test_missing_trial_count_names_the_flag(run_command):
    error = run_command("validate --model stationary --out out", status=2).err
    assert error.startswith("Error: ") and "--trials" in error and "`" not in error
