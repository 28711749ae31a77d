"""A second device that computes on the CPU, and fails where CUDA would for a tensor's place."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEVICE, CPU = torch.device("lazy", 0), torch.device("cpu")
BY_THE_FIRST = {"copy_", "expand_as", "view_as", "reshape_as", "__setitem__", "__getitem__"}
BY_THE_FIRST |= {"_has_compatible_shallow_copy_type", "new_tensor"}
"""These take their other tensors from the CPU too."""


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "is_there", False)


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for one in value for tensor in tensors_in(one)]
    return [value] if isinstance(value, Tensor) else []


def placed(result, there):
    for tensor in tensors_in(result) if there else ():
        tensor.untyped_storage().is_there = True
    return result


class FakeDevice(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        tensors = tensors_in([*args, *kwargs.values()])
        first = bool(tensors) and is_there(tensors[0])
        if name == "__get__" and first and func.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if func.__self__.__name__ == "device" else False
        if name in ("__set__", "_parse_to", "device"):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__") and first:
            raise TypeError("A tensor on the device was given to numpy.")
        if name in ("to", "cpu"):
            return self.moved(tensors[0], *(args[1:] if name == "to" else [CPU]), **kwargs)
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == DEVICE.type, CPU
            result = func(*args, **kwargs)
            result = result.clone() if any(result is one for one in tensors) else result
        else:
            places = {is_there(one) for one in tensors if one.ndim or is_there(one)}
            if len(places) > 1 and not (name in BY_THE_FIRST and (first or "item" not in name)):
                raise RuntimeError(f"Tensors of two devices meet in {name}.")
            there = first if name in BY_THE_FIRST else True in places
            result = func(*args, **kwargs)
        if there and kwargs.get("generator") is not None:
            raise RuntimeError(f"A generator of the CPU draws on the device, in {name}.")
        return placed(result, there)

    @staticmethod
    def moved(tensor, *args, device=None, dtype=None, copy=False, **ignored):
        there = is_there(tensor)
        for one in (*args, device):
            if isinstance(one, Tensor):
                there, dtype = is_there(one), one.dtype
            elif isinstance(one, str | torch.device):
                there = torch.device(one).type == DEVICE.type
            elif isinstance(one, torch.dtype):
                dtype = one
        copy = copy or there != is_there(tensor)
        return placed(tensor.to(dtype or tensor.dtype, copy=copy), there)
