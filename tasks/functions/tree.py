"""Random decision trees."""

from functools import partial
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from icl_lens.errors import InputError
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references import tree_bayes
from icl_lens.tasks.references.algorithm import Algorithm
from icl_lens.tasks.request import Makers, Request
from icl_lens.tasks.target import Target
from icl_lens.tasks.task import Task


def _split_coordinates(n_nodes: int | None, task: Task, request: Request) -> Target:
    """Returns a target that is 1 at each coordinate that the first `n_nodes` nodes split on."""

    def of_context(context: Prompts) -> Tensor:
        splits = context.latents["splits"][:, :n_nodes]
        return torch.zeros_like(context.x[:, 0]).scatter(1, splits, 1)

    return Target(request.name, of_context, is_latent=True, settles_answer=False)


class Tree(Task):
    """A full decision tree: uniform split coordinates and N(0, 1) leaves, as in Garg et al."""

    description = "a decision tree of depth {depth}"
    best_without_bayes = "knn:3"
    own_targets: ClassVar[Makers[Target]] = {
        "root_split": partial(_split_coordinates, 1),
        "relevant": partial(_split_coordinates, None),
    }
    default_targets: ClassVar[list[str]] = ["root_split", "relevant"]
    known_asymmetry: ClassVar[str] = "a tree splits along the axes"
    is_piecewise_constant = True
    is_costly = True

    kind: Literal["tree"] = "tree"
    depth: int = Field(default=4, ge=1, le=12)
    thresholds: Literal["zero", "normal", "mixed"] = "zero"
    """They are all 0, or drawn from N(0, 1). If mixed, each prompt picks one way at random."""

    def bayes(self) -> Algorithm:
        if cause := tree_bayes.obstacle(self):
            raise InputError(f"On trees, 'bayes' {cause}.")
        return Algorithm("bayes", partial(tree_bayes.posterior_mean, depth=self.depth))

    @property
    def default_references(self) -> list[str]:
        exact = ["bayes"] if self.has_bayes else []
        return [*exact, f"tree:{self.depth}", f"sign-tree:{self.depth}", "knn:3", "zero"]

    def evaluate(self, x: Tensor, generator: torch.Generator) -> tuple[Tensor, dict[str, Tensor]]:
        n_splits = 2**self.depth - 1  # node i has children 2i + 1 and 2i + 2
        splits = torch.randint(self.n_dims, (len(x), n_splits), generator=generator)
        leaves = torch.randn(len(x), n_splits + 1, generator=generator)
        thresholds = torch.zeros(len(x), n_splits)
        if self.thresholds != "zero":
            thresholds.normal_(generator=generator)
        if self.thresholds == "mixed":
            thresholds *= torch.randint(2, (len(x), 1), generator=generator)
        node = torch.zeros(x.shape[:2], dtype=torch.long)
        for _ in range(self.depth):
            value = x.gather(2, splits.gather(1, node)[..., None])[..., 0]
            node = 2 * node + 1 + (value > thresholds.gather(1, node))
        latents = {"splits": splits, "thresholds": thresholds, "leaves": leaves}
        return leaves.gather(1, node - n_splits), latents

    def knowable(self, prompts: Prompts) -> Tensor:
        """A leaf that no earlier example has reached cannot be known, and its mean is 0."""
        seen = (prompts.clean[:, :, None] == prompts.clean[:, None]).tril(-1).any(-1)
        return prompts.clean * seen
