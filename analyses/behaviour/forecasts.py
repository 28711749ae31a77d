"""Scoring the distributions of a model and of its task's Bayes predictor, on the same labels."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from icl_lens.models.inputs import with_query
from icl_lens.models.interface import Model
from icl_lens.stats.estimate import Estimate
from icl_lens.storage.columns import Column
from icl_lens.storage.journal import Row
from icl_lens.storage.tables import TableSpec
from icl_lens.tasks.forecast import Forecast
from icl_lens.tasks.shifts import Episodes
from icl_lens.tasks.task import Task

LEVELS = {"coverage_50": 0.5, "coverage_90": 0.9}
_OWN = {
    "predictor": Column("text", "`model`, or `bayes` where the task's posterior is known"),
    "metric": Column(
        "text",
        "`nll` is minus the log density of the query's label, noise included, in nats. "
        "`coverage_50` and `coverage_90` are the shares of labels in those central intervals",
    ),
    "gap": Column("number", "The model's value less that of `bayes`, on the same prompts"),
}
_SCORES = "value low high gap gap_low gap_high"
CALIBRATION = TableSpec(
    "calibration",
    "How well predicted distributions fit the labels, by k",
    f"model* predictor* k* metric* {_SCORES}",
    **_OWN,
)
CALIBRATION_MEANS = TableSpec(
    "calibration_means", "The same, averaged over k", f"model* predictor* metric* {_SCORES}", **_OWN
)

Forecasts = Mapping[str, Forecast]


def forecasts_at(model: Model, task: Task, episodes: Episodes, k: int) -> Forecasts:
    """Returns them by predictor, or none if the model has no distribution."""
    if not model.has_distribution:
        return {}
    prompts, query = episodes.prompts, episodes.queries[:, k]
    x, y = with_query(prompts.x[:, :k], prompts.y[:, :k], query)
    y[:, k] = episodes.truth[:, k] + (prompts.y - prompts.clean)[:, k]
    found = {"model": Forecast(*(one.cpu() for one in vars(model.forecast(x, y)).values()))}
    if posterior := task.has_bayes and task.bayes().distribution:
        found["bayes"] = Forecast.of(posterior(x[:, :k], y[:, :k], x[:, k:]), y[:, k:], "bayes")
    return found


def calibration_rows(by_k: Mapping[int, Forecasts]) -> dict[str, list[Row]]:
    scores = {k: {name: _scores(one) for name, one in each.items()} for k, each in by_k.items()}
    names = next(iter(scores.values()))
    means = {name: torch.stack([each[name] for each in scores.values()]).mean(0) for name in names}
    rows = [{"k": k, **row} for k, each in scores.items() for row in _rows(each)]
    return {CALIBRATION.name: rows, CALIBRATION_MEANS.name: list(_rows(means))}


def _scores(one: Forecast) -> Tensor:
    inside = [(one.quantile - 0.5).abs() <= level / 2 for level in LEVELS.values()]
    return torch.stack([-one.log_density, *inside], dim=1)


def _rows(scores: Mapping[str, Tensor]) -> Iterator[Row]:
    for name, values in scores.items():
        rows = Estimate.mean(values).columns("value")
        if name == "model" and "bayes" in scores:
            gaps = Estimate.mean(values - scores["bayes"]).columns("gap", "gap_")
            rows = [row | gap for row, gap in zip(rows, gaps, strict=True)]
        for metric, row in zip(["nll", *LEVELS], rows, strict=True):
            yield {"predictor": name, "metric": metric, **row}
