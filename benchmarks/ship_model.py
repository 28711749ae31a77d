"""Ships a trained model: rounds its weights to float16, measures it, and writes its card.

python benchmarks/ship_model.py out/linear-d8 "one core of an Intel Xeon at 2.6 GHz"
"""

import sys
from pathlib import Path

import torch
from torch import Tensor

import icl_lens
from icl_lens.models.catalogue import CARD, CARD_VERSION, SHIPPED
from icl_lens.models.checkpoint import load_checkpoint, save_checkpoint
from icl_lens.models.decoder.architecture import Shape
from icl_lens.models.inputs import last_answer
from icl_lens.models.tied.architecture import TiedArchitecture
from icl_lens.seeds import seeded
from icl_lens.stats.estimate import Estimate
from icl_lens.storage.files import to_json, write_files
from icl_lens.tasks.functions.gp import GaussianProcess
from icl_lens.tasks.functions.tree import Tree
from icl_lens.tasks.references.named import algorithm
from icl_lens.tasks.shifts import shift
from icl_lens.tasks.task import Task

N_PROMPTS = 20_000


def measures(model: icl_lens.Model, task: Task) -> dict[str, Tensor]:
    """Each prompt's squared error or distance."""
    k = model.n_points - 1
    prompts = task.sample(N_PROMPTS, model.n_points, seeded(0, "card"))
    if not model.layout.is_causal:  # each k would take a pass of its own
        last = last_answer(model, prompts.x, prompts.y)
        found = {f"mse at k = {k}": (last - prompts.clean[:, k]).square()}
        if isinstance(task, GaussianProcess):
            best = task.bayes().answer(prompts.x[:, :k], prompts.y[:, :k], prompts.x[:, k:])[:, 0]
            found[f"bayes's mse at k = {k}"] = (best - prompts.clean[:, k]).square()
            found[f"SPD to bayes at k = {k}"] = (best - last).square()
        return found
    ours = model.predict(prompts.x, prompts.y)
    ks = [task.n_dims, k] if model.d_cell and not isinstance(task, Tree) else [k]
    found = {f"mse at k = {i}": (ours - prompts.clean)[:, i].square() for i in ks}
    if isinstance(task, Tree) or getattr(task, "fixed_w", False):  # neither has a solver to follow
        return found
    if task.is_noisy:
        for name in task.with_noise(0.1).best_ridges + task.with_noise(0.5).best_ridges:
            solver = algorithm(name, task, model.n_points)
            theirs = solver.answer(prompts.x[:, :k], prompts.y[:, :k], prompts.x[:, k:])[:, 0]
            found[f"{name}'s mse at k = {k}"] = (theirs - prompts.clean[:, k]).square()
            found[f"SPD to {name} at k = {k}"] = (theirs - ours[:, k]).square()
        return {f"σ = {task.noise[0]:g}, {name}": values for name, values in found.items()}
    reference = algorithm(task.best_reference, task, model.n_points)
    spd = (ours - reference.predict(prompts.x, prompts.y)).square()
    return {
        f"SPD to {reference.name}, mean over k = 1…{k}": spd[:, 1:].mean(1),
        f"SPD to {reference.name} at k = {k}": spd[:, k],
        **found,
    }


def quality(model: icl_lens.Model) -> list[dict[str, object]]:
    tasks = {"": model.task}
    if getattr(model.task, "thresholds", None) == "mixed":
        names = ["thresholds:zero", "thresholds:normal"]
        tasks = {f"{name}, ": shift(name).applied_to(model.task) for name in names}
    return [
        {
            "measure": prefix + name,
            **Estimate.mean(values / model.task.error_scale).columns("value")[0],
        }
        for prefix, task in tasks.items()
        for sigma in task.noise
        for name, values in measures(model, task.with_noise(sigma)).items()
    ]


def describe(task: Task) -> str:
    if isinstance(task, Tree):
        return f"tree of depth {task.depth}, {task.thresholds} thresholds"
    noise = f", σ = {' or '.join(f'{sigma:g}' for sigma in task.noise)}"
    fixed = ", w fixed" if getattr(task, "fixed_w", False) else ""
    if isinstance(task, GaussianProcess):
        return f"Gaussian process, length {' or '.join(f'{v:g}' for v in task.length)}{noise}"
    return task.kind + fixed + (noise if task.is_noisy else "")


def size(arch: Shape) -> str:
    if isinstance(arch, TiedArchitecture):
        cells = f"cells of {arch.d_cell} and a shared vector of {arch.d_global}"
        return (
            f"a tied transformer with {arch.attention} attention, {arch.n_layers} layers, {cells}"
        )
    words = f"{arch.n_layers} layers × {arch.d_model}"
    words += ", with a bottleneck" if arch.bottleneck else ""
    words += "" if arch.layout.is_causal else f", {arch.attention} attention, not causal"
    if arch.n_levels:
        words += f", given each number's side of {arch.n_levels} levels"
        words += " (its sign among them)" if arch.n_levels % 2 else ""
    return words


def ship(trained: Path, hardware: str) -> None:
    model, run = load_checkpoint(trained), icl_lens.load_result(trained)
    folder, arch, task = SHIPPED / model.name, model.arch, model.task
    save_checkpoint(model, folder, torch.float16)
    last, parent = run.table.iloc[-1], run.run["settings"]["training"].get("start_from")
    card = {
        "format_version": CARD_VERSION,
        "description": f"{describe(task)}, d = {task.n_dims}, {arch.n_points} points; "
        + size(arch),
        "quality": quality(icl_lens.load(folder)),
        "method": f"{N_PROMPTS} fresh prompts, float16 weights, 95% bootstrap intervals; "
        f"errors divided by {task.error_scale:g}",
        "training": {
            **({"start_from": parent} if parent else {}),
            "steps": int(last["step"]),
            "minutes": round(last["seconds"] / 60),
            "on": hardware,
        },
    }
    write_files({folder / CARD: to_json(card)})
    print(*card["quality"], sep="\n")


if __name__ == "__main__":
    ship(Path(sys.argv[1]), sys.argv[2])
