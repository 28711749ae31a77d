"""Ships a trained model: rounds its weights to float16, measures it, and writes its card.

python benchmarks/ship_model.py out/linear-d8 "one core of an Intel Xeon at 2.6 GHz"
"""

import sys
from pathlib import Path

import pandas as pd
import torch

import icl_lens
from icl_lens.files import write_json
from icl_lens.models.catalogue import CARD, CARD_VERSION, SHIPPED
from icl_lens.models.checkpoint import load_checkpoint, save_checkpoint
from icl_lens.probes.intervals import mean_summary
from icl_lens.tasks.algorithms import algorithm, best_known
from icl_lens.tasks.prompts import stream

N_PROMPTS = 20_000


def quality(model: icl_lens.Model) -> list[dict[str, object]]:
    task, k = model.task, model.n_points - 1
    prompts = task.sample(N_PROMPTS, model.n_points, stream(0, "card"))
    reference = algorithm(best_known(task), task, model.n_points)
    ours = model.predict(prompts.x, prompts.y)
    spd = (ours - reference.predict(prompts.x, prompts.y)).square() / task.error_scale
    measures = {
        f"SPD to {reference.name}, mean over k = 1…{k}": spd[:, 1:].mean(1),
        f"SPD to {reference.name} at k = {k}": spd[:, k],
        f"mse at k = {k}": (ours - prompts.clean)[:, k].square() / task.error_scale,
    }
    if getattr(task, "fixed_w", False):  # it knows w, so it has no reason to follow OLS
        measures = {name: values for name, values in measures.items() if name.startswith("mse")}
    return [{"measure": name, **mean_summary("value", v)[0]} for name, v in measures.items()]


def ship(trained: Path, hardware: str) -> None:
    model = load_checkpoint(trained)
    folder, arch, task = SHIPPED / model.name, model.arch, model.task
    save_checkpoint(model, folder, torch.float16)
    last = pd.read_csv(trained / "loss.csv").iloc[-1]
    kind = task.kind + ", w fixed" * getattr(task, "fixed_w", False)
    card = {
        "format_version": CARD_VERSION,
        "description": f"{kind}, d = {task.n_dims}, {arch.n_points} points; "
        f"{arch.n_layers} layers × {arch.d_model}{', with a bottleneck' * arch.bottleneck}",
        "quality": quality(icl_lens.load(folder)),
        "method": f"{N_PROMPTS} fresh prompts, float16 weights, 95% bootstrap intervals; "
        f"errors divided by {task.error_scale:g}",
        "training": {
            "steps": int(last["step"]),
            "minutes": round(last["seconds"] / 60),
            "on": hardware,
        },
    }
    write_json(folder / CARD, card)
    print(*card["quality"], sep="\n")


if __name__ == "__main__":
    ship(Path(sys.argv[1]), sys.argv[2])
