"""Targets, by name: `xty`, `w_ols`, `gd:8`, `whitened:1`, …"""

from dataclasses import replace

import torch
from torch import Tensor

from icl_lens.errors import InputError, unknown
from icl_lens.tasks.functions.kinds import TASKS
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.references import online, solvers
from icl_lens.tasks.references.iterates import FAMILIES
from icl_lens.tasks.references.named import algorithm, algorithm_names
from icl_lens.tasks.request import Makers, Request
from icl_lens.tasks.target import Target
from icl_lens.tasks.task import Task
from icl_lens.user_code import Named, UserFunction, is_user_code, user_function


def target(
    name: Named, task: Task, n_points: int, step_size: float | None = None, causal: bool = True
) -> Target:
    """Returns the target called `name`, if it has a meaning for `task`."""
    if callable(name) or is_user_code(name):
        return _users_own(user_function(name))
    request = Request(name.strip().lower(), n_points, step_size, causal)
    if make := request.maker_in({**FOR_ANY_TASK, **task.own_targets, **task.hidden_targets}):
        return make(task, request)
    for kind, owner in TASKS.items():
        if request.maker_in(owner.own_targets):
            raise request.meaningless(f"a {kind} task, and this is {task.kind}")
    raise unknown("target", request.name, [*task.hidden_targets, *target_names()])


def target_names() -> list[str]:
    own = {name: None for task in TASKS.values() for name in task.own_targets}
    return [*FOR_ANY_TASK, *own, "file.py:function"]


def _users_own(function: UserFunction) -> Target:
    """The function's attribute `scope` says whether it has a value for each example."""
    scope = getattr(function.function, "scope", None)
    if scope not in (None, "prompt", "token"):
        raise InputError(f'{function.name}.scope must be "prompt" or "token", got {scope!r}.')

    def of_context(context: Prompts) -> Tensor:
        value = function(context.x.double().cpu(), context.y.double().cpu())
        shape = [len(context), *[None] * (getattr(value, "ndim", 2) - 1)]
        if scope == "token":
            shape[1:2] = [context.x.shape[1]]
        return function.checked(value, shape).to(context.x.device)

    name = function.name_beside([*target_names(), *algorithm_names(), "prediction"])
    plain = Target(name, of_context, settles_answer=False, code_digest=function.digest)
    return replace(plain, scope=scope) if scope else replace(plain, is_undeclared=True)


def _upper(symmetric: Tensor) -> Tensor:
    row, column = torch.triu_indices(*symmetric.shape[1:], device=symmetric.device)
    return symmetric[:, row, column]


def _xtx_inverse(task: Task, request: Request) -> Target:
    if not (penalty := request.penalty("1")):
        raise request.meaningless("a penalty above 0, since XᵀX has no inverse when k < d")
    return Target(request.name, lambda c: _upper(solvers.regularised_inverse(c.x, penalty)))


def _weights(task: Task, request: Request, estimator: str = "") -> Target:
    """Returns an algorithm's estimate of w. By default, `w_lda` is that of the algorithm `lda`."""
    if not task.suits_solvers:
        raise request.meaningless(f"a linear task, and this is {task.kind}")
    estimator = estimator or request.name.removeprefix("w_")
    estimate = algorithm(estimator, task, request.n_points, request.step_size).weights
    if estimate is None:
        raise InputError(f"The target '{request.name}' needs an algorithm that estimates weights.")
    return Target(request.name, lambda c: estimate(c.x, c.y), "w_like", is_weights=True)


def _w_ridge(task: Task, request: Request) -> Target:
    return _weights(task, request, f"ridge:{request.penalty('1')}")


def _w_ols(task: Task, request: Request) -> Target:
    plain, d = _weights(task, request), task.rank
    near = range(d - 1, d + 2)
    undefined = {
        k: f"With noise, w_ols has no finite variance at k = {k}, within 1 of d = {d}. "
        "Choose other values of k, or the target w_ridge:λ."
        for k in near
        if task.is_noisy
    }
    is_steady = task.ols_is_steady and not task.is_noisy
    return replace(plain, undefined=undefined, erratic=() if is_steady else near)


def _residuals(task: Task, request: Request) -> Target:
    estimator = request.argument or "ols"
    w = _weights(task, request, estimator).of_context
    fitted_by_ols = request.n_points if task.is_linear and not task.is_noisy else task.n_dims
    undefined = {
        k: f"OLS fits all {k} examples exactly here, so '{request.name}' is zero. "
        "Name an algorithm that leaves residuals, as in residuals:gd:2."
        for k in range(fitted_by_ols + 1 if estimator == "ols" else 1)
    }
    left = Target(request.name, lambda c: c.y - solvers.answers_of(w(c), c.x), "y_like")
    return replace(left, undefined=undefined)


def _online_penalty(request: Request) -> float:
    if (penalty := request.penalty("1")) < online.LEAST_PENALTY:
        raise request.meaningless(f"a penalty of {online.LEAST_PENALTY:g} or more")
    return penalty


def _whitened(task: Task, request: Request) -> Target:
    penalty = _online_penalty(request)

    def of_context(context: Prompts) -> Tensor:
        if request.causal:
            return online.whitened_points(context.x, penalty)
        return penalty * context.x.double() @ solvers.regularised_inverse(context.x, penalty)

    return Target(request.name, of_context, "x_like", "token")


def _residual(task: Task, request: Request) -> Target:
    penalty = _online_penalty(request)

    def of_context(c: Prompts) -> Tensor:
        if request.causal:
            return online.residuals(c.x, c.y, penalty)
        return c.y - solvers.answers_of(solvers.ridge(c.x, c.y, penalty), c.x)

    return Target(request.name, of_context, "y_like", "token")


def _noise_level(task: Task, request: Request) -> Target:
    if not task.has_mixed_noise:
        raise request.meaningless("a task whose noise differs between prompts")
    return Target(request.name, lambda c: c.latents["noise"], is_latent=True, settles_answer=False)


def _variance(task: Task, request: Request) -> Target:
    """Returns the variance of the query's label, noise included, under the exact posterior."""
    if not (posterior := task.has_bayes and task.bayes().distribution):
        raise request.meaningless("a task whose posterior is known: gp, or linear with noise")

    def of_context(c: Prompts) -> Tensor:
        return posterior(c.x[:, :-1], c.y[:, :-1], c.x[:, -1:]).variance

    return Target(request.name, of_context, settles_answer=False, sees_query=True)


FOR_ANY_TASK: Makers[Target] = {
    "xty": lambda *_: Target("xty", lambda c: solvers.xty(c.x, c.y), "w_like"),
    "w_ols": _w_ols,
    "xtx": lambda *_: Target("xtx", lambda c: _upper(solvers.xtx(c.x))),
    "xtx_inverse:λ": _xtx_inverse,
    "w_ridge:λ": _w_ridge,
    "ridge:λ": _w_ridge,
    "w_bayes": _weights,
    "residuals:ALGORITHM": _residuals,
    **{f"{family}:t": _weights for family in FAMILIES},
    "w_dmmse": lambda task, request: replace(_weights(task, request), symmetry=None),
    "w_logistic:λ": _weights,
    "w_lda:λ": _weights,
    "whitened:λ": _whitened,
    "residual:λ": _residual,
    "noise_level": _noise_level,
    "variance": _variance,
}
