"""Takes programs through the three tests that look inside the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from icl_lens.analyses.programs.rules.family import Program, Register
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.tests.edits import Editor, Moves, Place, edit_rows
from icl_lens.analyses.programs.tests.encoders import Encoders
from icl_lens.analyses.programs.tests.state import Decoded, StateTest
from icl_lens.analyses.programs.tests.stitching import Stitched, Stitcher
from icl_lens.analyses.programs.tests.traces import Trace
from icl_lens.models.inputs import chunks
from icl_lens.progress import track
from icl_lens.storage.journal import Row

N_FOR_WRITING = 16


@dataclass(frozen=True)
class Inside:
    """What the model's stream says of one program."""

    program: Program
    states: list[Decoded]
    stitched: Stitched
    edits: dict[Place, Moves]
    """The edits at which it predicts a move."""

    @property
    def edited(self) -> set[Register]:
        return {register for register, _ in self.edits}

    def state_rows(self) -> Iterator[Row]:
        for one in self.states:
            where = {"program": self.program.name, "part": one.register.name, "token": one.role}
            columns = (one.layers, one.r2.columns("r2"), one.untrained.value.tolist())
            for layer, r2, floor in zip(*columns, strict=True):
                yield {**where, "layer": layer, **r2, "untrained": floor}

    def rows(self) -> dict[str, list[Row]]:
        name, layers = self.program.name, self.program.layers
        return {
            "program_states": list(self.state_rows()),
            "stitching": list(self.stitched.rows(name, layers)),
            "program_edits": list(edit_rows(name, self.edits)),
        }


def examine(
    runner: ModelRunner, programs: Sequence[Program], states: StateTest, n_fit: int, n_test: int
) -> tuple[list[Inside], Stitched]:
    """Returns what is found for each program, and what stitching `none` does."""
    encoders, every = Encoders(runner, programs, n_fit), range(len(runner.tokens))
    prompts = runner.prompts("inside", n_test, n_test)
    stitcher, editor = Stitcher(runner, encoders), Editor(runner, encoders, programs, prompts)
    for rows in track(chunks(n_test, len(every)), "Stitching and editing"):
        masked, intact = runner.masked(prompts[rows]), runner.run(prompts[rows], every)
        traces = [Trace(program, masked) for program in programs]
        stitcher.add(prompts[rows], traces, *intact)
        editor.add(rows, traces, *intact)
    found = [
        Inside(program, list(states(program)), stitcher.of(i), editor.of(i))
        for i, program in enumerate(programs)
    ]
    return found, stitcher.of(None)


@torch.no_grad()
def unwritable_layer(runner: ModelRunner) -> int | None:
    """Returns the first layer from 1 where another prompt's stream leaves the answers unchanged.

    Stitching and edits could not fail there, so they would show nothing.
    """
    prompts = runner.prompts("writing", N_FOR_WRITING)
    answers, streams = runner.run(prompts, range(len(runner.tokens)))
    for layer in range(1, len(streams)):
        moved = runner.resumed(prompts, layer, streams[layer].transpose(0, 1).roll(1, 0)) - answers
        if moved.square().mean() < 1e-6 * answers.square().mean():
            return layer
    return None
