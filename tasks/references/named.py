"""Reference algorithms, by name: `ols`, `ridge:0.1`, `gd:8`, `knn:3`, …"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from icl_lens.errors import InputError, unknown
from icl_lens.tasks.functions.kinds import TASKS
from icl_lens.tasks.references import classifiers, learners, processes, solvers
from icl_lens.tasks.references.algorithm import Algorithm
from icl_lens.tasks.references.iterates import FAMILIES, Family
from icl_lens.tasks.request import Makers, Request
from icl_lens.tasks.task import Task
from icl_lens.user_code import Named, UserFunction, is_user_code, user_function


def algorithm(name: Named, task: Task, n_points: int, step_size: float | None = None) -> Algorithm:
    """Returns the algorithm called `name`. Its default step size suits `n_points` points."""
    if callable(name) or is_user_code(name):
        return _users_own(user_function(name))
    request = Request(name.strip().lower(), n_points, step_size)
    if make := request.maker_in({**FOR_ANY_TASK, **task.own_references}):
        return make(task, request)
    for kind, owner in TASKS.items():
        if request.maker_in(owner.own_references):
            raise InputError(f"'{request.name}' needs a {kind} task, and this is {task.kind}.")
    raise unknown("algorithm", request.name, algorithm_names())


def algorithm_names() -> list[str]:
    own = {name: None for task in TASKS.values() for name in task.own_references}
    return [*FOR_ANY_TASK, *own, "model:NAME", "file.py:function"]


def _users_own(function: UserFunction) -> Algorithm:
    def answer(x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        answers = function(*(part.double().cpu() for part in (x, y, queries)))
        return function.checked(answers, queries.shape[:2]).to(x.device)

    name = function.name_beside([*algorithm_names(), "truth", "random"])
    return Algorithm(name, answer, code_digest=function.digest)


def _ridge(task: Task, request: Request) -> Algorithm:
    return Algorithm.linear(request.name, partial(solvers.ridge, penalty=request.penalty()))


def _iteration(family: Family, task: Task, request: Request) -> Algorithm:
    steps = request.whole_number("1", 0, family.max_steps)
    eta = request.step_size or task.step_size(request.n_points - 1)
    return Algorithm.linear(request.name, lambda x, y: family.iterates(x, y, eta, [steps])[0])


def _classifier(fit: Callable[..., Sequence[Tensor]], task: Task, request: Request) -> Algorithm:
    """Its answer is P(y = 1) − P(y = −1), and its weights are those of the log-odds."""
    name, penalty = request.name, request.penalty("1")
    if not penalty:
        raise InputError(f"'{name}' needs a penalty above 0, since few examples are separable.")

    def answer(x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        w, intercept = fit(x, y, penalty)
        return ((solvers.answers_of(w, queries) + intercept[:, None]) / 2).tanh()

    return Algorithm(name, answer, lambda x, y: fit(x, y, penalty)[0], is_linear=False)


def _nearest_neighbours(task: Task, request: Request) -> Algorithm:
    """Its answer is the mean label of the n nearest examples, or of all if there are fewer."""
    n = request.whole_number("3", 1, 10**6)

    def answer(x: Tensor, y: Tensor, queries: Tensor) -> Tensor:
        distances = torch.cdist(queries.double(), x.double())
        nearest = distances.topk(min(n, x.shape[1]), largest=False).indices
        return y.double()[:, None].expand_as(distances).gather(2, nearest).mean(-1)

    return Algorithm(request.name, answer)


def _smoother(task: Task, request: Request) -> Algorithm:
    return Algorithm(request.name, partial(processes.smoother, length=request.length()))


FOR_ANY_TASK: Makers[Algorithm] = {
    "ols": lambda *_: Algorithm.linear("ols", solvers.ols),
    "ridge:λ": _ridge,
    "bayes": lambda task, _: task.bayes(),
    "averaging": lambda *_: Algorithm.linear("averaging", solvers.averaging),
    "knn:n": _nearest_neighbours,
    "smoother:LENGTH": _smoother,
    "zero": lambda *_: Algorithm.linear("zero", lambda x, y: torch.zeros_like(solvers.xty(x, y))),
    "logistic:λ": partial(_classifier, classifiers.logistic),
    "lda:λ": partial(_classifier, classifiers.lda),
    **{f"{name}:t": partial(_iteration, family) for name, family in FAMILIES.items()},
    **learners.LEARNERS,
}
