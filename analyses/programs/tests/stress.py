"""Tries a program under other conditions: the examples' order, shifts, turns and noise levels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.search.board import SECOND_ANSWERS
from icl_lens.analyses.programs.search.fitting import NEAR, improve
from icl_lens.analyses.programs.search.lenses import AnswerLenses, LensReadings
from icl_lens.analyses.programs.search.objective import Objective, centred, log_loss
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.analyses.programs.search.scores import by_pair, correlation, score, share, spd
from icl_lens.seeds import seeded
from icl_lens.storage.journal import Row
from icl_lens.tasks import turning
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references.algorithm import Algorithm
from icl_lens.tasks.shifts import shift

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


def shifted(runner: ModelRunner, purpose: str, n_prompts: int) -> dict[str, Prompts]:
    """Returns prompts under each shift that the task allows. Labels of ±1 are not scaled."""
    task, found = runner.model.task, {}
    left_out = ["scale_w:2"] * runner.masked(runner.prompts("signs", 16)).has_signs
    for name in SHIFTS if task.labels_any_x else SHIFTS[:-1]:
        if name not in left_out:
            generator = seeded(runner.seed, "programs", purpose, name)
            drawn = shift(name).sample(task, n_prompts, runner.n_points, generator)
            found[name] = drawn.prompts.to(runner.model.device)
    return found


def _answers_of(reference: Algorithm, runner: ModelRunner, prompts: Prompts) -> Tensor:
    x, y, n = prompts.x, prompts.y, runner.n_queries
    answers = torch.cat(
        [reference.answer(x[:, :k], y[:, :k], x[:, k : k + n]) for k in runner.ks], 1
    )
    return runner.masked(prompts).clip(answers.float())


def reference_rows(test: LensReadings, references: Sequence[Algorithm]) -> Iterator[Row]:
    """Yields the SPD of each reference algorithm to the model."""
    for reference in references:
        miss = _answers_of(reference, test.runner, test.prompts) - test.answers
        yield {"program": reference.name, **spd(by_pair(miss), test.runner).columns("spd")[0]}


def shift_rows(
    runner: ModelRunner,
    programs: Sequence[Program],
    references: Sequence[Algorithm],
    n_prompts: int,
) -> Iterator[Row]:
    """Yields each predictor's SPD to the model on shifted prompts, and whether they err alike."""
    for name, prompts in shifted(runner, "test", n_prompts).items():
        masked, truth = runner.masked(prompts), prompts.clean[:, runner.ks]
        answers = runner.answers(prompts)
        predicted = {one.name: one.answers(masked)[-1][:, runner.ks] for one in programs}
        predicted |= {one.name: _answers_of(one, runner, prompts) for one in references}
        for predictor, own in predicted.items():
            [row] = spd(own - answers, runner).columns("spd")
            errors = own - truth, answers - truth
            row["mse"], row["model_mse"] = (float(spd(error, runner).value) for error in errors)
            row["error_correlation"] = float(correlation(*errors).value)
            yield {"shift": name, "program": predictor, **row}


def floor_rows(
    lenses: AnswerLenses, readings: LensReadings, layers: Sequence[int]
) -> tuple[list[Row], list[Row]]:
    """Returns what no program can explain: of each layer's lens, and of the answers.

    Besides a lens's own noise, that is the asymmetry: half the model's squared change when x is
    rotated and y's sign is flipped at random. No built-in program changes at all.
    """
    prompts, runner, task = readings.prompts, readings.runner, readings.runner.model.task
    noise = share(readings.noise, centred(readings.lenses)).value.tolist()
    left = share(readings.lenses - readings.answers, centred(readings.answers)[None]).value.tolist()
    floors = [{"layer": i, "lens_r2": 1 - left[i], "lens_noise": noise[i]} for i in layers]
    is_plain = task.scoring is task and task.is_linear
    if not is_plain or turning.asymmetry(task, runner.model.n_points):
        return floors, []
    generator, (n, _, d) = seeded(runner.seed, "programs", "turn"), prompts.x.shape
    turns = turning.Turns.draw(n, d, generator, prompts.x.device)
    turned, sign = lenses.read(turns(prompts)), turns.sign[:, None]
    on_lenses = share(sign * turned.lenses - readings.lenses, centred(readings.lenses)).value / 2
    on_answers = spd((sign * turned.answers - readings.answers) / 2**0.5, runner)
    floors = [row | {"asymmetry": float(on_lenses[row["layer"]])} for row in floors]
    return floors, [{"program": "asymmetry", **on_answers.columns("spd")[0]}]


def noise_rows(program: Program, fit: LensReadings, test: LensReadings) -> Iterator[Row]:
    """Yields the multiple of the damping that fits best at each level of noise.

    The program is first refitted with one damping for all prompts. Only the lenses are matched,
    with a free scale, so a model that merely shrinks noisy answers gets one factor at all levels.
    """
    family, levels = program.families[0], sorted(set(fit.runner.model.task.noise))
    if len(levels) < 2 or len(program.spans) > 1 or family.damping not in program.table[0]:
        return
    family = family.drops().get(family.noise_weight, family)
    table = [{name: own[name] for name in family.constants(fit.masked)} for own in program.table]
    objective = Objective(fit.first(SECOND_ANSWERS // len(fit.runner.asked)), program.layers)
    plain = improve(Program.of(family, program.layers, table), objective, 8, NEAR)
    both = fit.first(len(test)), test
    for level in levels:
        scales, own = (r.plain((r.prompts.latents["noise"] - level).abs() < 1e-6) for r in both)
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
