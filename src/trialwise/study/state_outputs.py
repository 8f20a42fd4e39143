"""Writing occupancy.csv, psychometric.csv and their figures."""

from collections import defaultdict

import pandas as pd

from trialwise.storage.store import ResultStore
from trialwise.storage.study_directory import get_check_figure_path
from trialwise.study.check_result import CHECK_TITLES, plot_check
from trialwise.study.state_tables import build_default_tables, list_default_tables, select_state_fit
from trialwise.study.stored_study import StoredStudy


def write_state_outputs(study: StoredStudy, store: ResultStore, pictures: bool) -> None:
    """Write the tables of every fit that has them and, if `pictures`, each subject's figures."""
    first_fits = filter(None, (next(study.chosen(model), None) for model in study.models))
    if not (models := {fit.name for fit in first_fits if list_default_tables(fit)}):
        return
    tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for ranked_fits in study.rank_fits():
        fits = [fit for fit in ranked_fits if fit.name in models]
        for fit in sorted(fits, key=lambda fit: study.models.index(fit.name)):
            for kind, table in build_default_tables(fit).items():
                tables[kind].append(table)
                if pictures and fit is select_state_fit(fits):
                    from trialwise.plots.style import encode_png

                    title = f"{CHECK_TITLES[kind]}: subject {fit.subject}, {fit.name}"
                    path = get_check_figure_path(store.directory, kind, fit.subject)
                    store.write_bytes(path, encode_png(plot_check(kind, table, title)))
    for kind, kind_tables in tables.items():
        store.write_table(f"{kind}.csv", kind_tables)
