"""Two models' findings, side by side."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from icl_lens.analyses.behaviour.competence import COMPETENCE
from icl_lens.api.analyses import report
from icl_lens.api.shared import Folder, into
from icl_lens.errors import InputError
from icl_lens.models.checkpoint import CONFIG
from icl_lens.models.loading import Source, load
from icl_lens.probes.budget import DEFAULT_LIMIT_GB
from icl_lens.reports import registry
from icl_lens.reports.result import Result, load_result
from icl_lens.reports.sections.across.contrast import CONTRAST, ERRORS
from icl_lens.storage.folder import RUN, run_record
from icl_lens.storage.journal import Journal, Piece
from icl_lens.storage.tables import assemble


def contrast(
    first: Source | Result,
    second: Source | Result,
    *,
    n_prompts: int | None = None,
    max_memory: float | None = None,
    seed: int = 0,
    device: str | None = None,
    out: Folder = None,
) -> Result:
    """Sets the findings on two models side by side.

    Each is a result, its folder, or a model. A model gets a report first, in `out/first` or
    `out/second`.
    """
    limit = max_memory or DEFAULT_LIMIT_GB
    given = {"first": _opened(first, device, limit), "second": _opened(second, device, limit)}
    reported = partial(report, n_prompts=n_prompts, max_memory=max_memory, seed=seed)

    def work(journal: Journal) -> Result:
        results = [
            one if isinstance(one, Result) else reported(one, out=out and Path(out) / side)
            for side, one in given.items()
        ]
        names = [str(result.run["name"]) for result in results]
        if names[0] == names[1]:
            names = [f"{names[0]} ({side})" for side in given]
        sides = dict(zip(names, results, strict=True))
        pieces = (piece for name, result in sides.items() for piece in _side(name, result))
        tables = assemble("", pieces, [CONTRAST, ERRORS])
        notes = [f"{n}: {note}" for n, r in sides.items() for note in r.run.get("notes", [])]
        weights = {n: r.run["model"]["weights_sha256"] for n, r in sides.items()}
        settings = {n: r.run["settings"] for n, r in sides.items()}
        about = {"weights_sha256": weights, "settings": settings, "notes": notes}
        return Result(tables, run_record("contrast", name=" and ".join(names), **about))

    return into(out, work)


def _side(name: str, result: Result) -> Iterator[Piece]:
    tables = result.decided
    sections = {question: [(answer, "", "")] for question, answer in result.summary.items()}
    for one in registry.shown(tables):
        found = [(f.headline, f.evidence, f.folded) for f in one.findings(tables)]
        sections[one.title or "Does it beat a constant?"] = found
    yield CONTRAST.piece(
        {"model": name, "section": title, "rank": rank}
        | dict(zip(("claim", "evidence", "limit"), parts, strict=True))
        for title, found in sections.items()
        for rank, parts in enumerate(found, start=1)
    )
    errors = COMPETENCE.or_empty(tables)
    if "behaviour" in tables:
        errors = tables["behaviour"].query("metric == 'mse' and predictor == 'model'")
    yield ERRORS.piece(errors.assign(model=name)[list(ERRORS.columns)])


def _opened(source: Source | Result, device: str | None, max_memory: float) -> Source | Result:
    folder = Path(source).expanduser() if isinstance(source, str | Path) else None
    if folder and (folder / RUN).exists() and not (folder / CONFIG).exists():
        source = load_result(folder)
    if not isinstance(source, Result):
        return load(source, device=device, max_memory=max_memory)
    if "model" not in source.run:
        raise InputError(f"The result of `{source.run['command']}` is not about one model.")
    return source
