"""Are a model's answers linear in the query? If not, it has no weights to compare with others'."""

import torch
from jaxtyping import Float
from torch import Tensor

from icl_lens.models.inputs import TRIAL_POINTS
from icl_lens.models.interface import Model
from icl_lens.seeds import seeded
from icl_lens.tasks.references.solvers import answers_of, pseudo_inverse

QUERIES_PER_DIM, N_CONTEXTS = 8, 32
LINEAR = 0.9
"""The least R² of a linear function of the query, for a model to count as linear."""


def implicit_weights(
    queries: Float[Tensor, "batch query dim"], answers: Float[Tensor, "... batch query"]
) -> Float[Tensor, "... batch dim"]:
    """Returns the least-squares fit to the answers after each context. Needs queries ≫ dim."""
    return torch.einsum("bdq,...bq->...bd", pseudo_inverse(queries), answers.double())


def linear_fit(queries: Tensor, answers: Tensor) -> tuple[Float[Tensor, "batch dim"], float]:
    """Returns the implicit weights, and their R²."""
    weights = implicit_weights(queries, answers)
    residual = (answers - answers_of(weights, queries)).square().sum()
    # The fit spends d of each context's degrees of freedom, which would flatter R².
    unexplained = residual / (1 - queries.shape[2] / queries.shape[1]) / answers.square().sum()
    return weights, float(1 - unexplained)


def why_not_linear(model: Model, seed: int) -> str | None:
    """Returns a clause on how far from linear the model is, or None if it is near enough. A model
    of a linear task is not tested, since its distance from linear is then part of the result."""
    task, k = model.task, min(model.n_points - 1, max(TRIAL_POINTS, model.fewest_examples))
    if task.is_linear:
        return None
    generator = seeded(seed, "linearity")
    context = task.sample(N_CONTEXTS, k, generator)
    queries = task.draw_x(N_CONTEXTS * QUERIES_PER_DIM * task.n_dims, 1, generator)
    queries = queries.view(N_CONTEXTS, -1, task.n_dims)
    _, r2 = linear_fit(queries, model.predict_queries(context.x, context.y, queries).double().cpu())
    if r2 < LINEAR:
        return f"a linear function of the query explains {max(r2, 0):.2f} of {model.name}'s answers"
    return None
