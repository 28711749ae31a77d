"""Tries a program under other conditions: the examples' order, shifts, turns and noise levels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.search.fitting import Objective, centred, improve, log_loss
from icl_lens.analyses.programs.search.lenses import AnswerLenses, LensReadings
from icl_lens.analyses.programs.search.rounds import NEAR, SECOND_ANSWERS
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.search.scores import correlation, score, share, spd
from icl_lens.seeds import seeded
from icl_lens.stats.estimate import Estimate
from icl_lens.storage.journal import Row
from icl_lens.tasks.shifts import shift
from icl_lens.tasks.turning import Turns

SHIFTS = ("scale_x:0.5", "scale_x:1.5", "scale_w:2", "skewed")
STILL = 1e-8
"""An answer that moves by less than this share of itself has only been rounded differently."""
FACTORS = [2 ** (quarter / 4) for quarter in range(-10, 11)]
FEWEST_AT_A_LEVEL = 50


def order_rows(
    lenses: AnswerLenses, readings: LensReadings, programs: Sequence[Program]
) -> Iterator[Row]:
    """Reverses the examples of the longest context. Does each lens move as the program does?

    `moved` is half the mean squared change of the lens, as a share of its variance.
    """
    prompts = readings.prompts
    order = [*reversed(range(prompts.x.shape[1] - 1)), -1]
    other = lenses.read(replace(prompts, x=prompts.x[:, order], y=prompts.y[:, order]))
    moves = (other.lenses - readings.lenses)[..., -1:]
    moved = share(moves, centred(readings.lenses[..., -1:])).value / 2
    for program in programs:
        before, after = (program.answers(r.masked)[..., -1:] for r in (readings, other))
        own = (after - before) * (share(after - before, before).value > STILL)[:, None, None]
        alike = correlation(own, moves[list(program.layers)])
        for layer, row in zip(program.layers, alike.columns("correlation"), strict=True):
            yield {"program": program.name, "layer": layer, **row, "moved": float(moved[layer])}


def shift_rows(runner: ModelRunner, programs: Sequence[Program], n_prompts: int) -> Iterator[Row]:
    """Yields each program's SPD to the model on shifted prompts, and whether the two err alike."""
    task = runner.model.task
    for name in SHIFTS if task.labels_any_x else SHIFTS[:-1]:
        generator = seeded(runner.seed, "programs", name)
        prompts = shift(name).sample(task, n_prompts, runner.n_points, generator).prompts
        prompts = prompts.to(runner.model.device)
        masked, truth = runner.masked(prompts), prompts.clean[:, runner.ks]
        answers = runner.answers(prompts)
        for program in programs:
            own = program.answers(masked)[-1][:, runner.ks]
            [row] = spd(own - answers, runner).columns("spd")
            errors = own - truth, answers - truth
            row["mse"], row["model_mse"] = (float(spd(error, runner).value) for error in errors)
            row["error_correlation"] = float(correlation(*errors).value)
            yield {"shift": name, "program": program.name, **row}


def asymmetry(lenses: AnswerLenses, readings: LensReadings) -> tuple[Tensor, Estimate]:
    """Returns how much the model changes when x is rotated and y's sign is flipped at random.

    No built-in program changes at all, so none can explain this. It is given as a share of each
    layer's lens, and as an SPD of the answers.
    """
    prompts, runner = readings.prompts, readings.runner
    generator, (n, _, d) = seeded(runner.seed, "programs", "turn"), prompts.x.shape
    turns = Turns.draw(n, d, generator, prompts.x.device)
    turned, sign = lenses.read(turns(prompts)), turns.sign[:, None]
    on_lenses = share(sign * turned.lenses - readings.lenses, centred(readings.lenses))
    on_answers = spd(sign * turned.answers - readings.answers, runner)
    return on_lenses.value / 2, on_answers.apply(lambda both: both / 2)


def noise_rows(program: Program, fit: LensReadings, test: LensReadings) -> Iterator[Row]:
    """Yields the multiple of the damping that fits best at each level of noise.

    The program is first refitted with one damping for all prompts. Only the lenses are matched,
    with a free scale, so a model that merely shrinks noisy answers gets one factor at all levels.
    """
    family, levels = program.family, sorted(set(fit.runner.model.task.noise))
    if len(levels) < 2 or family.damping not in program.table[0]:
        return
    kept, extra = set(program.table[0]) - {family.noise_weight}, family.refinements(fit.masked)
    kinds = family.constants(fit.masked) | {n: kind for n, kind in extra.items() if n in kept}
    table = [{name: constants[name] for name in kinds} for constants in program.table]
    plain = replace(program, table=table, shared=[name for name in program.shared if name in kinds])
    objective = Objective(fit[: SECOND_ANSWERS // len(fit.runner.ks)], program.layers)
    plain = improve(plain, kinds, objective, 8, NEAR)
    both = fit[: len(test)], test
    for level in levels:
        scales, own = (r[(r.prompts.latents["noise"] - level).abs() < 1e-6] for r in both)
        if min(len(scales), len(own)) < FEWEST_AT_A_LEVEL:
            continue
        losses = []
        for factor in FACTORS:
            table = [{**c, family.damping: factor * c[family.damping]} for c in plain.table]
            losses.append(score(replace(plain, table=table), scales, own).lenses.apply(log_loss))
        [row] = losses[0].choose(_best_factor, *losses[1:]).columns("damping_factor")
        yield {"program": program.name, "noise": level, **row}


def _best_factor(*losses: Tensor) -> Tensor:
    return losses[0].new_tensor(FACTORS)[torch.stack(losses).argmin(0)]
