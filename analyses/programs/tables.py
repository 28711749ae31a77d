"""The tables that an extraction writes, and how to read the chosen program from them."""

import re
from collections.abc import Iterator, Mapping

import pandas as pd

from icl_lens.storage.columns import ERROR, SHARE, Column
from icl_lens.storage.journal import Row
from icl_lens.storage.tables import Tables, TableSpec

PROGRAM_FILE = "program.py"
EXPLAINED = ("identified", "consistent")
"""The verdicts of a layer at which its rule passes the tests."""
_BY_LAYER = {
    "rate_x": Column("number", "The step of u. A constant that a rule lacks is blank"),
    "rate_y": Column("number", "The step of the answer"),
    "damping": Column("number", "What is added to a norm or to a softmax's sum, or a solver's λ"),
}
_LATER = {
    "momentum": Column("number", "The share of the last step that is carried into this one"),
    "length": Column("number", "The length that the scores are measured in", "the units of x"),
    "query_rate": Column("number", "An encoder's query's rates, over its examples'"),
    "query_length": Column("number", "Its length, over theirs"),
}
REFINEMENTS = {
    "decay": Column("number", "The rates fall with position, as (i/d)^−decay"),
    "growth": Column("number", "The damping rises with the key's position, as (j/d)^growth"),
    "crowding": Column("number", "A row of aᵢⱼ is divided by 1 + crowding Σⱼ |aᵢⱼ|"),
    "r_weight": Column("number", "The weight of a key's own rⱼ² in its norm"),
    "misfit": Column("number", "The weight of the mean squared residual in the damping"),
}
_CONSTANTS = _BY_LAYER | REFINEMENTS | _LATER
_SPD = Column("number", "The mean squared difference from the model's answers", ERROR)


class ProgramTable(TableSpec):
    """A table in which each row is about one program."""

    def __init__(self, name: str, meaning: str, layout: str, /, **own: Column) -> None:
        own["program"] = Column("text", "A program's name")
        super().__init__(name, meaning, layout, **own)

    def of_chosen(self, tables: Tables) -> pd.DataFrame:
        rows = self.or_empty(tables)
        return rows[rows["program"] == chosen_program(tables)]


PROGRAMS = ProgramTable(
    "programs",
    "The best program of each name, the nearest first: its constants and its distance from each "
    "layer. Each constant of a user's own family adds a column",
    f"model* program* layer* {' '.join(_BY_LAYER | REFINEMENTS)} other_constants distance low high "
    f"gap gap_low gap_high verdict parts? {'? '.join(_LATER)}?",
    other_constants=Column("text", "Constants that are named like another column: `low = 0.1; …`"),
    distance=Column("number", "What the program leaves unexplained of the answer lens", SHARE),
    gap=Column("number", "Its distance minus the nearest program's, paired", SHARE),
    verdict=Column("text", "`accepted`, `ties` or `rejected`"),
    parts=Column("text", "The parts of the layer's rule; blank for a user's own"),
    **_CONSTANTS,
)
PROGRAMS.takes_more_columns = True
LAYERS = TableSpec(
    "program_layers",
    "A verdict for each layer, on the accepted program or else the nearest",
    "model* layer* rule verdict ties distance recovered edit_correlation failed edits_count?",
    rule=Column("text", "The rule that the program applies there, or `none`"),
    verdict=Column("text", "`identified`, `consistent`, `unexplained` or `idle`"),
    ties=Column("text", "The other rules that do as well there, the nearest first"),
    distance=PROGRAMS.columns["distance"],
    recovered=Column("number", "As in `stitching.csv`"),
    edit_correlation=Column("number", "Of the moves, pooled over the registers edited there"),
    failed=Column("text", "The tests that fail there"),
    edits_count=Column("flag or blank", "Whether edits there move the answers enough to be a test"),
)
CONSTANTS = ProgramTable(
    "program_constants",
    "Every constant. Those of the leading programs, and of a user's own, have intervals",
    "model* program* layer* constant* value low high",
    constant=Column("text", "Its name"),
)
ACCEPTANCE = ProgramTable(
    "acceptance",
    "The tests of each program. Only contenders and their nearest rivals take the last three",
    "model* program* n_constants test* value low high threshold passed",
    n_constants=Column("whole", "Fitted constants, over all layers"),
    test=Column(
        "text",
        "`answers`, `lenses`, `grafts`, `rivals`, `state`, `stitching`, `edits`, `edit_slope` "
        "or `no_move`",
    ),
    threshold=Column(
        "number", "The limit, which [each test](extraction.md#the-five-tests) defines"
    ),
    passed=Column("flag", "Whether it passed"),
)
EDITS = ProgramTable(
    "program_edits",
    "With one register of one point changed: do the later answers move as the program's do?",
    "model* program* layer* part* correlation low high slope slope_low slope_high size",
    part=Column("text", "The register, or `answer`"),
    correlation=Column("number", "Between the model's moves and the program's"),
    slope=Column("number", "Of the model's moves on the program's"),
    size=Column("number", "The model's mean squared move over the program's"),
)
ANSWERS = TableSpec(
    "program_answers",
    "How well each program predicts the model's answers",
    "model* program* spd low high",
    program=Column("text", "A program, a reference, or `asymmetry`: the floor for any program"),
    spd=_SPD,
)
FLOORS = TableSpec(
    "lens_floors",
    "What each layer's answer lens reads, and what of it no program can explain",
    "model* layer* lens_r2 lens_noise asymmetry",
    lens_r2=Column("number", "What the lens explains of the model's answer", SHARE),
    lens_noise=Column("number", "The lens's error from being fitted on a finite sample", SHARE),
    asymmetry=Column("number", "Half its change under a random rotation and sign", SHARE),
)
STATES = ProgramTable(
    "program_states",
    "A program's state, decoded from the stream, beyond what a token's own input gives",
    "model* program* part* token* layer* r2 low high untrained",
    part=Column("text", "A register, such as `u` or `w`, or else `answer`"),
    token=Column("text", "The role of the tokens: `x`, `y` or an encoder's `query`"),
    untrained=Column("number", "The R² of the untrained twin that does best", SHARE),
)
STITCHING = ProgramTable(
    "stitching",
    "The model, with one layer's stream replaced by an encoding of a program's state. The program "
    "`none` takes no step",
    "model* program* layer* spd low high stream_r2 recovered? recovered_low? recovered_high?",
    recovered=Column("number", "1 − its SPD over `none`'s; blank where `none` changes little"),
    spd=_SPD,
    stream_r2=Column("number", "What the encoding explains of the stream", SHARE),
)
ORDER = ProgramTable(
    "program_order",
    "With the longest context's examples reversed: does each lens move as the program does?",
    "model* program* layer* correlation low high moved",
    correlation=Column("number", "Between the two moves; 0 if order plays no part"),
    moved=Column("number", "Half the lens's mean squared move", SHARE),
)
SHIFTS = TableSpec(
    "program_shifts",
    "Programs against the model, on prompts unlike those that they were fitted to",
    "model* shift* program* spd low high mse model_mse error_correlation",
    program=Column("text", "A program, `ols`, or the nearest reference"),
    spd=_SPD,
    mse=Column("number", "The program's error", ERROR),
    model_mse=Column("number", "The model's error", ERROR),
    error_correlation=Column("number", "Between their errors"),
)
HEADS = ProgramTable(
    "program_heads",
    "Each attention head's scores against the program's, and what ablating the head does",
    "model* program* layer* site* source* correlation low high plain ablated? ablated_low? "
    "ablated_high?",
    ablated=Column(
        "number", "How the lenses' moves without it correlate with the program's without the step"
    ),
    source=Column("text", "The token of example j that is attended to: `x`, `y` or `next`"),
    correlation=Column("number", "After removing each row's and each position's mean"),
    plain=Column("number", "The same with xᵢ·xⱼ, which needs no program"),
)
NOISE = ProgramTable(
    "program_noise",
    "For a task of mixed noise: the damping that fits the lenses best at each level",
    "model* program* noise* damping_factor low high",
    damping_factor=Column("number", "As a multiple of the one that fits all levels together"),
)
TEXT = ProgramTable(
    "program_text",
    "The accepted program, or else the nearest of those that pass the most tests",
    "model* program* formula code",
    formula=Column("text", "One layer's update, as mathematics"),
    code=Column("text", f"The text of `{PROGRAM_FILE}`; blank unless it was accepted"),
)
ALL = (
    *(PROGRAMS, LAYERS, CONSTANTS, ACCEPTANCE, ANSWERS, FLOORS, STATES, STITCHING, EDITS),
    *(ORDER, SHIFTS, HEADS, NOISE, TEXT),
)


def chosen_program(tables: Tables) -> str:
    """Returns the name of the accepted program, or else of the one that came nearest to that."""
    return str(TEXT.of(tables)["program"].iloc[0])


def references(tables: Tables) -> pd.DataFrame:
    """Returns the reference algorithms' rows of `ANSWERS`, the nearest to the model first."""
    rows, programs = ANSWERS.of(tables), {*PROGRAMS.of(tables)["program"], "asymmetry"}
    return rows[~rows["program"].isin(programs)].sort_values("spd", kind="stable")


def states_at_best_role(tables: Tables) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yields each register of the chosen program, with its rows of `STATES` at the role of token
    where it is decoded best."""
    for part, rows in STATES.of_chosen(tables).groupby("part", sort=False):
        yield part, rows[rows["token"] == rows.groupby("token")["r2"].mean().idxmax()]


def _is_for_a_constant(column: str) -> bool:
    return column in _CONSTANTS or column not in PROGRAMS.columns


def constant_columns(constants: Mapping[str, float]) -> Row:
    """Returns one layer's constants as columns of `PROGRAMS`."""
    own = {name: value for name, value in constants.items() if _is_for_a_constant(name)}
    others = "; ".join(f"{n} = {v:.5g}" for n, v in constants.items() if n not in own)
    return {**own, "other_constants": others or None}


def constants_by_layer(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns a column for each constant in one program's rows of `PROGRAMS`."""
    rows = rows.set_index("layer")
    pairs = (re.findall(r"(\w+) = ([^;]+)", text) for text in rows["other_constants"].fillna(""))
    others = pd.DataFrame(map(dict, pairs), rows.index).apply(pd.to_numeric, errors="coerce")
    own = rows[list(filter(_is_for_a_constant, rows))].drop(columns=others.columns, errors="ignore")
    return pd.concat([own.select_dtypes("number"), others], axis=1).dropna(axis=1, how="all")


def source_of(tables: Tables) -> str | None:
    """Returns the text of `program.py`, if one model's tables hold it."""
    return next(iter(TEXT.of(tables)["code"].dropna()), None) if TEXT.name in tables else None
