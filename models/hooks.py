"""TransformerLens's hooks, under its classic names, with a mistyped name made an error."""

import re
from abc import abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens import ActivationCache, HookedRootModule
from transformer_lens.hook_points import HookPoint

from icl_lens.errors import InputError, nearest

Hook = tuple[str, Callable[..., Tensor]]


def classic_hooks(n_layers: int) -> list[str]:
    """Returns TransformerLens's names for layers 0 to `n_layers`."""
    return ["blocks.0.hook_resid_pre", *(f"blocks.{i}.hook_resid_post" for i in range(n_layers))]


def overwrite(index: Any, value: Tensor) -> Callable[..., Tensor]:
    """Returns a hook that sets `activation[:, *index]` to `value`."""

    def hook_function(activation: Tensor, hook: Any) -> Tensor:
        activation = activation.clone()
        activation[:, *(index if isinstance(index, tuple) else (index,))] = value.to(activation)
        return activation

    return hook_function


def has_torch_hooks(modules: Iterable[nn.Module]) -> bool:
    """Returns whether torch would run a forward hook, local or global, on any of the modules."""
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return True
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def _same_stream(name: str, names: Container[str]) -> str:
    """Maps a block's `hook_resid_pre` to the previous `hook_resid_post`, if only that exists."""
    match = re.fullmatch(r"blocks\.([0-9]+)\.hook_resid_pre", name)
    before = f"blocks.{int(match[1]) - 1}.hook_resid_post" if match else name
    return before if name not in names and before in names else name


def _needs_gradient(point: Any, inputs: Any, output: Any) -> None:
    if not torch.is_grad_enabled():
        raise InputError(
            f"The net switches gradients off at {point.name}, as a reentrant checkpoint of its own "
            "does. Use torch.utils.checkpoint, or leave that hook point out of names_filter."
        )


def _refuse_rerun(module: nn.Module, inputs: Any) -> None:
    raise InputError(
        f"The net runs its {type(module).__name__} again in the backward pass, where hooks do not "
        "reach it. Switch its checkpointing off, or use torch.utils.checkpoint."
    )


class _Cached(dict[str, Tensor]):
    def __init__(self, values: dict[str, Tensor], names: Iterable[str]) -> None:
        super().__init__(values)
        self.names = set(names)

    def __missing__(self, name: str) -> Tensor:
        if (same := _same_stream(name, self.names)) not in self:
            raise KeyError(f"{name} is not in the cache. See cache.keys() and model.hook_dict.")
        return self[same]


class Hooked(HookedRootModule):
    def add_layer_hooks(self, names: list[str]) -> None:
        """Makes these the only hook points. `setup` would also rename a foreign net's modules."""
        self.layer_hooks, self.hook_dict = names, {}
        self.hook_layers = self.add_hook_points(names)

    def add_hook_points(self, names: Iterable[str]) -> nn.ModuleList:
        """Returns new hook points, which the caller must keep as a submodule."""
        points = {name: HookPoint() for name in names}
        for name, point in points.items():
            point.name = name
        self.hook_dict |= points
        self.mod_dict = dict(self.hook_dict)
        return nn.ModuleList(points.values())

    def has_hooks(self) -> bool:
        """Returns whether any hook is attached: TransformerLens's, or torch's on any module."""
        points = self.hook_dict.values()
        return any(point.has_hooks() for point in points) or has_torch_hooks(self.modules())

    def run_with_cache(  # type: ignore[override]
        self, x: Any, y: Any, loss: Callable[[Tensor], Tensor] | None = None, **options: Any
    ) -> tuple[Tensor, ActivationCache]:
        """Returns the predictions and every hook point's value. Takes TransformerLens's options.

        `incl_bwd` adds each one's gradient as `NAME_grad`: of the scalar `loss(predictions)`, or
        else of each prompt's last prediction.
        """
        if options.get("incl_bwd"):
            loss = loss or (lambda predictions: predictions[:, -1].sum())
            output, cache = self._with_gradients(x, y, loss, **options)
        elif loss is not None:
            raise InputError("loss is for gradients, so it needs incl_bwd=True.")
        else:
            output, cache = super().run_with_cache(x, y, **options)
        cached = _Cached(cache, self.hook_dict)
        return output, ActivationCache(cached, self, not options.get("remove_batch_dim"))

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _with_gradients(
        self,
        x: Any,
        y: Any,
        loss: Callable[[Tensor], Tensor],
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        **options: Any,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the predictions, and a cache with gradients. It leaves none on the weights."""
        cache, forward, backward = self.get_caching_hooks(**options)
        inputs = [part.detach().clone().requires_grad_() for part in self.checked(x, y)]
        weights = [weight for weight in self.parameters() if weight.is_floating_point()]
        with ExitStack() as stack:
            for weight in weights:
                stack.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_()
            stack.enter_context(self.hooks(forward, backward, reset_hooks_end, clear_contexts))
            for name, _ in backward:
                stack.callback(self.hook_dict[name].register_forward_hook(_needs_gradient).remove)
            output = self(*inputs)
            if not output.requires_grad:
                raise InputError("The net switches gradients off, or detaches its answers.")
            value = loss(output)
            if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                raise InputError("loss must turn the predictions into one number, by torch.")
            for module in self.modules():
                stack.callback(nn.Module.register_forward_pre_hook(module, _refuse_rerun).remove)
            torch.autograd.grad(value, [*inputs, *weights], allow_unused=True)
        return output.detach(), cache

    @abstractmethod
    def checked(self, x: Any, y: Any) -> tuple[Tensor, Tensor]:
        """Returns x and y as the model takes them."""

    def run_with_hooks(self, *inputs: Any, **options: Any) -> Any:
        """Takes x and y, or the one tensor from `as_tokens`."""
        if len(inputs) == 1 and "y" not in options:
            [tokens] = inputs
            if not isinstance(tokens, Tensor) or tokens.ndim != 4:
                raise InputError(
                    "The model takes x and y. Where TransformerLens asks for tokens, as in its "
                    "patching helpers, give it model.as_tokens(x, y)."
                )
            inputs = (tokens[:, :, :-1, 0], tokens[:, :, -1, 0])
        return super().run_with_hooks(*inputs, **options)

    def get_caching_hooks(self, names_filter: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._check_hooks(names_filter)
        if not (isinstance(names_filter, str | None) or callable(names_filter)):
            names_filter = list(names_filter)
        return super().get_caching_hooks(names_filter, *args, **kwargs)

    def add_caching_hooks(self, names_filter: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._check_hooks(names_filter)
        return super().add_caching_hooks(names_filter, *args, **kwargs)

    def add_hook(self, name: str | Callable[[str], bool], *args: Any, **kwargs: Any) -> None:
        name = name if callable(name) else _same_stream(name, self.hook_dict)
        self._check_hooks(name)
        super().add_hook(name, *args, **kwargs)

    def _enable_hook(self, name: Any, hook: Any, dir: Any) -> None:
        name = _same_stream(name, self.hook_dict)
        self._check_hooks(name)
        super()._enable_hook(name, hook, dir)

    def _check_hooks(self, names: str | Sequence[str] | Callable[[str], bool] | None) -> None:
        """Refuses names that match nothing, which TransformerLens would pass in silence."""
        if callable(names):
            if not any(map(names, self.hook_dict)):
                raise InputError("The filter matches no hook point. See model.hook_dict.")
        elif names is not None:
            for name in [names] if isinstance(names, str) else names:
                if name not in self.hook_dict:
                    hint = nearest(name, self.hook_dict)
                    raise InputError(f"Unknown hook point '{name}'.{hint} See model.hook_dict.")
