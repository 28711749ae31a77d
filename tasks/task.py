"""What every task has: a distribution of x, a class of functions, and label noise."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Float
from pydantic import Field, NonNegativeFloat, PrivateAttr, field_validator, model_validator
from torch import Tensor

from icl_lens.config import Config, unset
from icl_lens.errors import InputError
from icl_lens.seeds import seeded
from icl_lens.tasks import inputs as distributions
from icl_lens.tasks.hyperparameters import Hyperparameter, Listed
from icl_lens.tasks.inputs import Inputs
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references.algorithm import Algorithm
from icl_lens.tasks.references.iterates import stable_step_size
from icl_lens.tasks.request import Makers
from icl_lens.tasks.target import Target

N_FOR_STEP_SIZE, MOST_POINTS_FOR_STEP_SIZE = 2000, 2**19
SIMPLE_REFERENCES = ("gd", "averaging", "knn:3", "zero")


class Task(Config):
    """A distribution of prompts, and what suits it: references, targets and a description."""

    description: ClassVar[str] = "{kind}"
    """The words that complete "A prompt has examples of …". Settings go in braces."""
    own_references: ClassVar[Makers[Algorithm]] = {}
    """The reference algorithms that exist for this kind of task only."""
    own_targets: ClassVar[Makers[Target]] = {}
    """The targets that exist for this kind of task only."""
    best_without_bayes: ClassVar[str] = "ridge:1"
    """The reference to hold a model against where no exact one is known."""
    suits_solvers: ClassVar[bool] = False
    """Whether it makes sense to estimate linear weights from its prompts."""
    is_linear: ClassVar[bool] = False
    """Whether each clean label is w·x, with w among the prompt's latents."""
    ols_is_steady: ClassVar[bool] = False
    """Whether, without noise, OLS's weights are probed by default even at k near d."""
    is_symmetric: ClassVar[bool] = False
    """Whether, on N(0, I) inputs, it is proved that turning x and negating y change nothing."""
    is_classification: ClassVar[bool] = False
    """Whether every label is −1 or 1."""
    grows_with_x: ClassVar[bool] = False
    """Whether its labels are proportional to the size of x."""
    is_piecewise_constant: ClassVar[bool] = False
    """Whether its functions have no slope, so that `compare` measures no implicit weights."""
    is_costly: ClassVar[bool] = False
    """Whether it needs long prompts and slow references. Analyses then do less by default."""
    labels_any_x: ClassVar[bool] = True
    """False if only a fixed set of points has labels."""
    knows_clean_labels: ClassVar[bool] = True
    """False if its labels come from the user, and may already have noise in them."""

    kind: str
    n_dims: int = Field(ge=1, le=1024)
    noise: tuple[NonNegativeFloat, ...] = Field(default=(0.0,), min_length=1)
    """The standard deviation of label noise. Each prompt draws one from the list."""
    inputs: str | None = Field(default=None, exclude_if=unset)
    """The distribution of x; by default N(0, I). A file that it names is read by `with_inputs`."""
    _inputs: Inputs | None = PrivateAttr(default=None)
    _scoring: "Task | None" = PrivateAttr(default=None)

    @field_validator("noise", mode="before")
    @classmethod
    def _one_or_many(cls, noise: Any) -> Any:
        return (noise,) if isinstance(noise, int | float) else noise

    @model_validator(mode="after")
    def _with_built_in_inputs(self) -> Self:
        if self.inputs and self._inputs is None and distributions.is_built_in(self.inputs):
            self._inputs = distributions.inputs(self.inputs, self.n_dims)
        return self

    @property
    def source_of_x(self) -> Inputs | None:
        """The distribution of x, or None if that is N(0, I)."""
        if self.inputs and self._inputs is None:
            raise InputError(
                f"This model's inputs come from {self.inputs}, and loading a model opens no file "
                "that it names. Name it yourself: --inputs, or inputs=… in Python."
            )
        return self._inputs

    def with_inputs(self, source: Inputs | None) -> Self:
        source = None if source and source.name == "gaussian" else source
        changed = self.model_copy(update={"inputs": source and source.name})
        changed._inputs = source
        return changed

    @property
    def moments(self) -> Float[Tensor, "dim dim"]:
        """E[xxᵀ]."""
        d, source = self.n_dims, self.source_of_x
        return source.moments[:d, :d] if source else torch.eye(d, dtype=torch.float64)

    @property
    def rank(self) -> int:
        """How many independent directions x has, whatever the units of its columns."""
        if self._inputs is None:
            return self.n_dims
        sizes = self.moments.diagonal().sqrt().clamp(min=1e-100)
        return int(torch.linalg.matrix_rank(self.moments / sizes / sizes[:, None], rtol=1e-7))

    def step_size(self, n_context: int) -> float:
        """Returns about the inverse of XᵀX's top eigenvalue, and less if x has heavy tails."""
        if self.source_of_x is None:
            return stable_step_size(n_context, self.n_dims)
        variances = torch.linalg.eigvalsh(self.moments)
        usual = ((n_context * variances[-1]).sqrt() + variances.sum().sqrt()) ** 2
        n_prompts = max(8, min(N_FOR_STEP_SIZE, MOST_POINTS_FOR_STEP_SIZE // n_context))
        x = self.draw_x(n_prompts, n_context, seeded(0, "step size"))
        return 1 / max(float(usual), float(torch.linalg.matrix_norm(x, 2).max()) ** 2)

    @property
    def plain_scale(self) -> float:
        """The mean square that the labels have if x is N(0, I)."""
        return 1.0

    @property
    def error_scale(self) -> float:
        """What errors are divided by, so that predicting zero scores about 1."""
        if self.inputs and self.grows_with_x:
            return self.plain_scale * float(self.moments.diagonal().mean())
        return self.plain_scale

    @property
    def is_noisy(self) -> bool:
        return max(self.noise) > 0

    @property
    def has_mixed_noise(self) -> bool:
        return len(set(self.noise)) > 1

    @property
    def is_solved_by_ridge(self) -> bool:
        """Whether the Bayes predictor is a ridge, or a mixture of them."""
        return False

    @property
    def ols_is_exact(self) -> bool:
        """Whether y is linear in x, with no noise. If not, OLS has no finite error near k = d."""
        return self.is_linear and not self.is_noisy

    @property
    def known_asymmetry(self) -> str | None:
        """Why rotating x or flipping the sign of y changes the task, if that needs no test."""
        return None

    def bayes(self) -> Algorithm:
        """Returns the posterior mean under the task's own prior, or raises the reason why not."""
        raise InputError(
            f"This {self.kind} task has no Bayes predictor in closed form. 'bayes' needs a task "
            "that has one, such as a tree, or a linear task with Gaussian weights."
        )

    @property
    def has_bayes(self) -> bool:
        try:
            return bool(self.bayes())
        except InputError:
            return False

    @property
    def returns_clean_labels(self) -> bool:
        """Whether a user's function gives its labels without their noise too."""
        return False

    @property
    def hidden_targets(self) -> Makers[Target]:
        """Targets like `own_targets`, which only a user's function can name."""
        return {}

    @property
    def hyperparameters(self) -> dict[str, Hyperparameter]:
        """By the name of its target, each hidden value whose implied answer we know."""
        is_known = self.has_mixed_noise and self.has_bayes
        return {"noise_level": Listed(self, "noise", sorted(self.noise))} if is_known else {}

    @property
    def best_reference(self) -> str:
        """The algorithm that a model's loss is held against."""
        if self.ols_is_exact:
            return "ols"
        return "bayes" if self.has_bayes else self.best_without_bayes

    @property
    def default_references(self) -> list[str]:
        return ["ols", "ridge:0.1", *SIMPLE_REFERENCES]

    @property
    def default_targets(self) -> list[str]:
        return ["xty", "w_ols"] if self.suits_solvers else ["xty"]

    def for_training(self, recipe: Path) -> Self:
        """Returns the task ready to be trained on, given the path of the recipe that names it."""
        return self

    @property
    def content_of_inputs(self) -> str:
        """A hash of the file or the function that x comes from, if one has been read."""
        return self._inputs.content if self._inputs else ""

    @property
    def code_digest(self) -> str:
        """A hash of what its settings leave out: users' code and files, and any shift."""
        shifted = self._scoring.model_dump_json() if self._scoring else ""
        shifted += self._scoring.code_digest if self._scoring else ""
        return self.content_of_inputs + shifted

    @property
    def scoring(self) -> "Task":
        """The task on which probes fitted on this one are scored. By default, it is this one."""
        return self._scoring or self

    @property
    def has_own_query(self) -> bool:
        """Whether the query is drawn unlike the examples. A prompt then serves only one k."""
        return False

    def longest_context(self, n_points: int) -> int:
        return n_points - 1

    def scored_on(self, other: "Task") -> Self:
        changed = self.model_copy()
        changed._scoring = other
        return changed

    def with_rows_apart(self, n_points: int) -> Self:
        """Returns the task with half of a data file's rows for fitting, and half for scoring."""
        source = self.source_of_x
        if source is None or not source.n_rows:
            return self
        fitting, scoring = source.split(source.n_rows // 2, n_points, "for scoring")
        return self.with_inputs(fitting).scored_on(self.with_inputs(scoring))

    def independent(
        self, values: Float[Tensor, " batch"], queries: Float[Tensor, "batch dim"]
    ) -> Float[Tensor, " unit"]:
        """Merges the values of prompts that are not independent, so that an interval is valid."""
        return values

    def held_out(self, prompts: Prompts, n: int, generator: torch.Generator) -> Prompts:
        """Returns `prompts`, with the last n replaced by prompts from the task `scoring`."""
        if self._scoring is None:
            return prompts
        others = self._scoring.sample(n, prompts.k + 1, generator).to(prompts.x.device)
        return prompts[: len(prompts) - n].followed_by(others)

    def with_noise(self, sigma: float | None) -> Self:
        """Returns the task with other label noise. None keeps the task's own."""
        if sigma is not None and not 0 <= sigma < 1e6:
            raise InputError(f"The noise σ must be 0 or more, and below 1e6; got {sigma}.")
        return self if sigma is None else self.model_copy(update={"noise": (float(sigma),)})

    def draw_x(self, n_prompts: int, n_points: int, generator: torch.Generator) -> Tensor:
        """Where a curriculum has cut `n_dims`, x gets only the inputs' first coordinates."""
        if (source := self.source_of_x) is None:
            return torch.randn(n_prompts, n_points, self.n_dims, generator=generator)
        return source.draw((n_prompts, n_points, source.n_dims), generator)[..., : self.n_dims]

    @abstractmethod
    def evaluate(
        self, x: Float[Tensor, "batch point dim"], generator: torch.Generator
    ) -> tuple[Float[Tensor, "batch point"], dict[str, Tensor]]:
        """Draws a function for each prompt. Returns its values at x, and its hidden values."""

    def knowable(self, prompts: Prompts) -> Float[Tensor, "batch point"]:
        """Returns less noisy labels to train on: their mean, given the earlier examples, is
        that of the clean labels."""
        return prompts.clean

    def label(self, x: Float[Tensor, "batch point dim"], generator: torch.Generator) -> Prompts:
        clean, latents = self.evaluate(x, generator)
        return self.noisy(Prompts(x, clean, clean, latents), generator)

    def noisy(self, prompts: Prompts, generator: torch.Generator) -> Prompts:
        choice = torch.randint(len(self.noise), (len(prompts),), generator=generator)
        sigma, clean = torch.tensor(self.noise)[choice], prompts.clean
        y = clean + sigma[:, None] * torch.randn(clean.shape, generator=generator)
        return Prompts(prompts.x, y, clean, {**prompts.latents, "noise": sigma})

    def sample(self, n_prompts: int, n_points: int, generator: torch.Generator) -> Prompts:
        return self.label(self.draw_x(n_prompts, n_points, generator), generator)
