"""One optimiser step at a time. A step's prompts depend only on the seed and the step's number."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from icl_lens.models.decoder.blocks import Mask
from icl_lens.models.decoder.stack import Stack
from icl_lens.models.decoder.transformer import attention_mask
from icl_lens.models.kinds import build
from icl_lens.models.restarts import Resid
from icl_lens.models.training.muon import Muon
from icl_lens.models.training.recipe import Recipe
from icl_lens.models.training_data import TrainingData
from icl_lens.seeds import seeded
from icl_lens.tasks.functions.tree import Tree
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.task import Task


def has_bfloat16(device: torch.device) -> bool:
    """Returns whether the hardware has bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if not hasattr(torch.cpu, "get_capabilities"):  # older torch tells only in private
        return device.type == "cpu" and (
            torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        )
    has = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(has.get, ["avx512_bf16", "amx_bf16", "bf16"]))


class Trainer:
    def __init__(self, recipe: Recipe, name: str, device: torch.device) -> None:
        self.recipe, self.step = recipe, 0
        settings = recipe.training
        self.model = build(recipe.model, recipe.task, name, settings.seed).to(device)
        self.task: Task = recipe.task.with_inputs(recipe.training_inputs())
        """What batches are drawn from. It lacks the rows that are held out."""
        self._record(TrainingData())
        self.in_bfloat16 = bool(settings.bfloat16) and has_bfloat16(device)
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for key, parameter in self.model.named_parameters():
            if ".out." in key:  # each block starts as the identity
                nn.init.zeros_(parameter)
            is_matrix = key.startswith("blocks.") and parameter.ndim == 2
            (matrices if is_matrix else others).append(parameter)
        can_fuse = device.type in ("cpu", "cuda")
        self.optimisers: dict[str, torch.optim.Optimizer] = {
            "muon": Muon(matrices, settings.muon_lr, settings.weight_decay),
            "adam": torch.optim.AdamW(
                others, settings.adam_lr, betas=(0.9, 0.95), weight_decay=0, fused=can_fuse
            ),
        }

    def _record(self, before: TrainingData) -> None:
        self.model.training_data = before.then(self.recipe.task.source_of_x, self.task.source_of_x)

    @torch.no_grad()
    def start_from(self, trained: Stack) -> None:
        """Takes `trained`'s weights, with labels and answers rescaled to this task's size of y."""
        self.model.load_state_dict(trained.state_dict())
        self._record(trained.training_data)
        self.model.rescale_labels((self.model.task.plain_scale / trained.task.plain_scale) ** 0.5)

    @property
    def _done(self) -> float:
        return self.step / self.recipe.training.steps

    def batch(self) -> Prompts:
        """Returns this step's prompts. y keeps its variance, however few dimensions they use."""
        full, settings, curriculum = self.task, self.recipe.training, self.recipe.curriculum
        n_dims = curriculum.grown(curriculum.start_dims, full.n_dims, self._done)
        n_points = curriculum.grown(curriculum.start_points, self.model.n_points, self._done)
        if not self.model.layout.is_causal:
            fewest, generator = settings.fewest_examples or 1, seeded(settings.seed, "k", self.step)
            k = torch.randint(min(fewest, n_points - 1), n_points, (), generator=generator)
            n_points = int(k) + (settings.n_queries or 1)
        is_fixed = not full.labels_any_x or getattr(full, "pool", None)  # cannot lose dimensions
        sizes = {"n_dims": full.n_dims if is_fixed else n_dims}
        if isinstance(full, Tree):
            sizes["depth"] = curriculum.grown(curriculum.start_depth, full.depth, self._done)
        task = full.model_copy(update=sizes)
        generator = seeded(settings.seed, "train", self.step)
        small = task.sample(settings.batch_size, n_points, generator)
        scale = (full.error_scale / task.error_scale) ** 0.5
        y = small.clean * scale + (small.y - small.clean)
        wanted = small.clean
        if settings.denoised:
            latents = {**small.latents, "noise": small.latents["noise"] / scale}
            wanted = task.knowable(Prompts(small.x, y / scale, small.clean, latents))
        return Prompts(self.model.widened(small.x), y, wanted * scale).to(self.model.device)

    def _mask(self) -> Mask | None:
        """Returns masks that send a growing share of the batch through a bottleneck, or None."""
        fraction = self.recipe.curriculum.bottleneck_fraction
        if not getattr(self.recipe.model, "bottleneck", False) or self._done >= fraction:
            return None
        masks = attention_mask(self.model.token_map(self.model.n_points), bottleneck=False)
        masks = masks.to(self.model.mask).repeat(self.recipe.training.batch_size, 1, 1, 1)
        masks[: int(len(masks) * self._done / fraction)] = self.model.mask
        return masks

    def _last_layer(self, prompts: Prompts) -> tuple[Resid, list[int]]:
        """Returns it, with the positions that answer."""
        x, y, k = prompts.x, prompts.y, -(self.recipe.training.n_queries or 1)
        if k == -1:
            return self.model.last_layer(x, y, self._mask()), self.model.token_map(
                prompts.k
            ).answers
        return self.model.restarts.at_queries(x[:, :k], y[:, :k], x[:, k:])[-1], list(range(-k))

    def advance(self, prompts: Prompts) -> Tensor:
        """Takes one step, and returns its squared error against clean labels, over all answers.

        That is also what it lowers, unless the model has a distribution. It then lowers the
        negative log-likelihood of the labels with their noise.
        """
        model, kind = self.model, self.model.device.type
        with torch.autocast(kind, torch.bfloat16) if self.in_bfloat16 else nullcontext():
            resid, positions = self._last_layer(prompts)
            predictions, asked = model.read_out(resid)[:, positions], slice(-len(positions), None)
        weights = torch.arange(1, len(positions) + 1).to(prompts.y)
        weights = weights ** ((model.layout.is_causal and self.recipe.training.late_weight) or 0)
        squares = (predictions - prompts.clean[:, asked]).square() * weights / weights.mean()
        loss = error = squares.mean() / self.recipe.task.error_scale
        if model.has_distribution:
            surprise = -model.read_distribution(resid, positions).log_prob(prompts.y[:, asked])
            loss = (surprise * weights).mean() / weights.mean()
        self.model.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        for optimiser in self.optimisers.values():
            for group in optimiser.param_groups:
                group["lr"] = optimiser.defaults["lr"] * self.recipe.training.lr_factor(self.step)
            optimiser.step()
        self.step += 1
        return error.detach()

    def state(self) -> dict[str, Tensor]:
        """Returns all that the next step depends on, as flat named tensors."""
        state = {f"model/{key}": value for key, value in self.model.state_dict().items()}
        for name, optimiser in self.optimisers.items():
            for index, entry in optimiser.state_dict()["state"].items():
                state |= {f"{name}/{index}/{key}": value for key, value in entry.items()}
        return {**state, "step": torch.tensor(self.step)}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.step = int(state["step"])
        self.model.load_state_dict({key: state[f"model/{key}"] for key in self.model.state_dict()})
        for name, optimiser in self.optimisers.items():
            entries: dict[int, dict[str, Tensor]] = {}
            for path, value in state.items():
                if path.startswith(f"{name}/"):
                    _, index, key = path.split("/")
                    entries.setdefault(int(index), {})[key] = value
            optimiser.load_state_dict({**optimiser.state_dict(), "state": entries})
