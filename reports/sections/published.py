"""Each published claim, beside our measurement."""

from collections.abc import Iterator

import pandas as pd

from icl_lens.analyses.published.papers import PUBLISHED
from icl_lens.reports.finding import Finding, Rows
from icl_lens.reports.presenter import Presenter
from icl_lens.reports.wording import precise
from icl_lens.storage.tables import Tables


def findings(tables: Tables) -> Iterator[Finding]:
    table = (rows := Rows(tables)).take(PUBLISHED, PUBLISHED.of(tables))
    first, ours = table.iloc[0], table.drop_duplicates("model")
    sizes = "; ".join(f"{row.model}, {row.our_model}" for row in ours.itertuples())
    of_baseline = table["predictor"].fillna("model") != "model"
    groups = {"our model": table[~of_baseline], "baselines": table[of_baseline]}
    counts = [
        f"{(own['verdict'] == 'agrees').sum()} of {len(own)} results on {whose}"
        for whose, own in groups.items()
        if len(own)
    ]
    n_open = (table["verdict"] == "inconclusive").sum()
    inconclusive = f"Of all {len(table)}, {n_open} cannot be told either way. " if n_open else ""
    yield Finding(
        rows,
        f"{' and '.join(counts)} agree with {first['source']}.",
        f"{inconclusive}Their model: {first['their_model']}; ours: {sizes}.",
        "A difference may come from that gap in size and training, and does not refute the paper.",
    )
    for _, claim in table.iterrows():
        row = (rows := Rows(tables)).take(PUBLISHED, claim)
        ours = "none" if pd.isna(row["value"]) else precise(row["value"], row["low"], row["high"])
        yield Finding(
            rows,
            f"{row['verdict'].capitalize()}: {row['claim']}.",
            f"Published: {row['published']}. Ours: {ours}.",
            f"To agree: {row['rule']}.",
        )


PRESENTER = Presenter([PUBLISHED], "Does it agree with the paper?", findings=findings)
