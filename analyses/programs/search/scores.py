"""How near a program comes to the model, on prompts that it was not fitted to."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.programs.rules.family import Program
from icl_lens.analyses.programs.search.lenses import LensReadings
from icl_lens.analyses.programs.search.objective import Objective, centred, log_loss
from icl_lens.analyses.programs.search.runner import ModelRunner
from icl_lens.stats.estimate import Estimate

Values = Float[Tensor, "... batch k"]


def mean(values: Values) -> Estimate:
    return Estimate.mean(values.mean(-1).movedim(-1, 0))


def share(part: Values, whole: Values) -> Estimate:
    """Returns the ratio of two mean squares."""
    return mean(part.square()).apply(lambda a, b: a / (b + 1e-30), mean(whole.square()))


def correlation(a: Values, b: Values) -> Estimate:
    """Returns the correlation of values whose means are 0. It is 0 where either does not vary."""
    sizes = mean(a * a), mean(b * b)
    return mean(a * b).apply(lambda ab, aa, bb: ab / (aa * bb + 1e-60).sqrt(), *sizes)


def spd(differences: Values, runner: ModelRunner) -> Estimate:
    """Returns the squared prediction difference: their mean square, over the task's scale."""
    return mean(differences.square() / runner.model.task.error_scale)


def entry(estimate: Estimate, index: int | slice) -> Estimate:
    return estimate.apply(lambda values: values[..., index])


def by_pair(values: Values) -> Values:
    """Puts prompts 2i and 2i + 1 in one row, since with the same x they are not independent."""
    return values.reshape(*values.shape[:-2], -1, 2 * values.shape[-1])


@dataclass(frozen=True)
class Score:
    program: Program
    shares: Estimate
    """The unexplained share of each layer's lens, of the answers, and of any grafts."""
    spd: Estimate

    @property
    def lenses(self) -> Estimate:
        return entry(self.shares, slice(len(self.program.layers)))

    @property
    def answers(self) -> Estimate:
        return entry(self.shares, len(self.program.layers))

    @property
    def grafts(self) -> Estimate | None:
        has_grafts = len(self.shares.value) > len(self.program.layers) + 1
        return entry(self.shares, -1) if has_grafts else None

    @property
    def loss(self) -> Estimate:
        return self.shares.apply(log_loss)


def score(program: Program, fit: LensReadings, test: LensReadings) -> Score:
    """Scores `program` on `test`. Only the mix that matches each lens is taken from `fit`."""
    layers, n_asked = list(program.layers), test.answers.shape[1]
    known, asked = Objective(fit, layers), Objective(test, layers)
    sizes = [centred(one.lenses[layers]).square().sum((1, 2)).sqrt() + 1e-20 for one in (fit, test)]
    mix = known.mix(known.values(program, known.held(program.states(fit.masked))))
    mix = mix * (sizes[0] / sizes[1])[:, None, None, None]
    errors = asked.errors(program, asked.held(program.states(test.masked)), mix).mT
    answers = (asked.answers / asked.size).expand(len(errors) - len(layers), -1, -1)
    whole = torch.cat([asked.lenses, answers]).mT * (n_asked / errors.shape[2]) ** 0.5
    miss = errors[len(layers), :, :n_asked] * asked.size
    if test.masked.grafts is not None:
        errors, whole, miss = map(by_pair, (errors, whole, miss))
    return Score(program, share(errors, whole), spd(miss, test.runner))
