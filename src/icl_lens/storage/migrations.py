"""What earlier releases stored differently, and how it is brought up to date when it is read.

Files are never rewritten. A column that a table has gained needs no entry here, since a `?` in its
`TableSpec` marks it as optional. Three migrations need packages that this one may not import:

- `TrainingData.read` describes a checkpoint or a training state that has no record of its data.
- `Trainee.folder` finds a sweep's run that was named after an absolute path.
- `with_decisions` works out the decisions of a result folder that has none.
"""

from typing import Any

import pandas as pd

NOISE = "noise_level"
AS_NOISE_SWAPS = {"own": "noise", "donor": "donor_noise"}
AS_NOISE_SWAPS |= {f"same_value_{end}": f"same_noise_{end}" for end in ("effect", "low", "high")}
"""What `noise_swaps.csv` calls the columns of `hidden_swaps.csv`."""


def trained_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """Updates the recipe in a training state.

    A `fewest_examples` that did not fit in a prompt used to stand for the most that do.
    """
    training = dict(recipe["training"])
    if "fewest_examples" in training:
        most = recipe["model"]["n_points"] - 1
        training["fewest_examples"] = min(training["fewest_examples"], most)
    return recipe | {"training": training}


def run_record(run: dict[str, Any]) -> dict[str, Any]:
    """Updates a `run.json`, which used to have no checksums of its files."""
    earlier = [{**one, "sha256": one.get("sha256", {})} for one in run.get("earlier", [])]
    return {**run, "sha256": run.get("sha256", {}), "earlier": earlier}


def result_table(name: str, table: pd.DataFrame) -> pd.DataFrame:
    """Updates a table of a result folder.

    A sweep used not to record how many seeds its grid had, so those that finished are counted.
    A program's rule used to follow from its name, and from the refinements that were not 0.
    """
    if name == "programs" and table["parts"].isna().all():
        return table.assign(parts=table.apply(_parts, axis=1))
    if name == "models":
        n_finished = table.groupby("variant")["seed"].transform("nunique")
        return table.assign(n_seeds=table["n_seeds"].fillna(n_finished))
    return table


def result_tables(tables: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Adds `hidden_swaps` to a folder from when only the noise level was swapped."""
    if "noise_swaps" not in tables or "hidden_swaps" in tables:
        return tables
    swaps = tables["noise_swaps"].rename(columns={old: new for new, old in AS_NOISE_SWAPS.items()})
    values = {name: swaps[name].map("{:g}".format) for name in ("own", "donor")}
    return {**tables, "hidden_swaps": swaps.assign(target=NOISE, **values)}


def _parts(row: pd.Series) -> str | None:
    codes = {"gd": "xx/1", "gd++": "uu/1", "gram-schmidt": "uu/uu", "gram-schmidt-ux": "uu/ux"}
    refinements = [n for n in ("crowding", "decay", "growth", "misfit", "r_weight") if row[n]]
    if "/" in (code := codes.get(row["program"], row["program"])):
        return " ".join([code, "product", "linear", *refinements])
    return " ".join([code, *refinements]) if code in ("batch-gd", "newton", "cg", "ridge") else None
