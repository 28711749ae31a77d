"""A result folder: CSV tables, `run.json`, and whatever else the command made."""

import platform
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from icl_lens.errors import InputError
from icl_lens.storage import migrations
from icl_lens.storage.files import checksum, read_versioned, to_json, write_files
from icl_lens.storage.locks import locked
from icl_lens.storage.ownership import Files, Ledger, unused
from icl_lens.storage.tables import TableSpec, from_csv, last_row_is_short, to_csv

FORMAT_VERSION = 1
RUN, OTHERS, EARLIER = "run.json", "other-models", "earlier"
OF_THE_FOLDER = ("files", "sha256", "lines", "earlier")
"""The keys of `run.json` that describe the folder's files, and not the run itself."""
LIBRARIES = ("icl-lens", "torch", "numpy", "pandas", "transformer-lens", "concept-erasure")


def run_record(command: str, **details: Any) -> dict[str, Any]:
    versions = {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}}
    ours = {"intervals": "studentised", "versions": versions}
    return {"format_version": FORMAT_VERSION, "command": command, **details, **ours}


def owner_of(run: Mapping[str, Any]) -> tuple[str, str]:
    """Returns whose results a run holds: a name, and a hash that tells namesakes apart."""
    if run["command"] == "contrast":
        return str(run["name"]), " ".join(run["weights_sha256"].values())
    otherwise = run.get("file_id", run["command"])
    return str(run.get("name")), run.get("model", {}).get("weights_sha256", otherwise)


@contextmanager
def opened(folder: Path) -> Iterator[None]:
    """Locks a folder for one run, after refusing a `run.json` that icl-lens did not write."""
    _records(folder)
    with locked(folder):
        yield


def write_folder(folder: Path, run: Mapping[str, Any], files: Files, stale: Sequence[str]) -> Path:
    """Writes `files` and `run.json`, and returns the folder that they went to.

    No other result is lost. A report keeps its folder, so another command on the same model goes
    to a subfolder. Any other command's result is copied whole into `EARLIER`, and its files that
    are not replaced also stay where they are. Another model's results move into `OTHERS`.

    `stale` names files that the model's earlier runs may have written, and that would be mistaken
    for this run's if they stayed.
    """
    records = _records(folder)
    own = [record for record in records if owner_of(record) == owner_of(run)]
    displaced = own[-1] if own and own[-1]["command"] != run["command"] else None
    if displaced and displaced["command"] == "report":
        inside = folder / run["command"]
        warnings.warn(f"{folder} holds a report, so this result goes to {inside}.", stacklevel=2)
        return write_folder(inside, run, files, stale)
    gone = {name for record in own for name in record["files"] if name in stale} - set(files)
    earlier = [
        {**record, "files": kept}
        for record in own
        if (kept := [name for name in record["files"] if name not in files and name not in gone])
    ]
    sums = {name: checksum(content) for name, content in files.items()}
    texts = {name: content for name, content in files.items() if isinstance(content, str)}
    lines = {name: text.count("\n") for name, text in texts.items() if name.endswith(".csv")}
    record = {**run, "files": list(files), "sha256": sums, "lines": lines, "earlier": earlier}
    # The records vouch for their files too, in a folder that has lost its ledger or never had one.
    vouched = {name: one for last in records for name, one in last["sha256"].items()}
    ledger = Ledger(folder, vouched)

    def make_room() -> None:
        _move_away(folder, [one for one in records if one not in own])
        if displaced:
            _copy_whole(folder, displaced)
        ledger.remove(gone)

    ledger.write({**files, RUN: to_json(record)}, once_ready=make_room)
    return folder


def _records(folder: Path) -> list[dict[str, Any]]:
    """Returns the record of each run that has files in the folder, the latest last."""
    if not (folder / RUN).exists():
        return []
    last = read_run(folder)
    return [*last.pop("earlier"), last]


def _present(folder: Path, records: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the runs' files that are still there. A name that leads outside is ignored."""
    names = dict.fromkeys(name for record in records for name in record["files"])
    inside = (name for name in names if (folder / name).resolve().is_relative_to(folder.resolve()))
    return [name for name in inside if (folder / name).is_file()]


def _copy_whole(folder: Path, record: Mapping[str, Any]) -> None:
    place = unused(folder / EARLIER / re.sub(r"\W", "_", record["command"]))
    copies = {name: (folder / name).read_bytes() for name in _present(folder, [record])}
    copies[RUN] = to_json(record).encode()
    write_files({place / name: data for name, data in copies.items()})
    warnings.warn(f"The earlier result of {record['command']} is kept in {place}.", stacklevel=2)


def _move_away(folder: Path, records: list[dict[str, Any]]) -> None:
    for owner in dict.fromkeys(map(owner_of, records)):
        *earlier, last = (record for record in records if owner_of(record) == owner)
        stem = f"{re.sub(r'[^A-Za-z0-9_-]', '_', owner[0])[:60]}-{checksum(owner[1])[:8]}"
        place = unused(folder / OTHERS / stem)
        write_files({place / RUN: to_json(last | {"earlier": earlier})})
        for name in _present(folder, [*earlier, last]):
            (place / name).parent.mkdir(exist_ok=True)
            (folder / name).replace(place / name)
        warnings.warn(f"The earlier results of {owner[0]} have moved to {place}.", stacklevel=2)


def changed_files(folder: Path, run: Mapping[str, Any]) -> list[str]:
    """Returns the files that are gone, or are not as the run wrote them."""
    sums = run["sha256"]
    return [
        name
        for name in run["files"]
        if not (folder / name).is_file() or (name in sums and checksum(folder / name) != sums[name])
    ]


def read_run(folder: Path) -> dict[str, Any]:
    run = read_versioned(folder / RUN, FORMAT_VERSION)
    if not isinstance(run.get("files"), list) or "command" not in run:
        raise InputError(f"{folder / RUN} is damaged: it lacks its command or its list of files.")
    return migrations.run_record(run)


def read_tables(
    folder: Path, run: Mapping[str, Any], specs: Mapping[str, TableSpec]
) -> dict[str, pd.DataFrame]:
    """Returns a run's tables. One that a user has saved again is read if it has all its rows."""
    tables = {}
    for path in (folder / Path(name).name for name in run["files"] if name.endswith(".csv")):
        table = from_csv(path, specs.get(path.stem))
        tables[path.stem] = migrations.result_table(path.stem, table)
        if run["sha256"].get(path.name, checksum(path)) == checksum(path):
            continue
        now, then = to_csv(table).count("\n"), run["lines"][path.name]
        if now != then or last_row_is_short(path):
            raise InputError(
                f"{path} has been cut short or edited: it has {now} lines, where the run wrote "
                f"{then} whole ones. Run the command again."
            )
        warnings.warn(
            f"{path} has changed since it was written, and is read as it is now.", stacklevel=2
        )
    return tables
