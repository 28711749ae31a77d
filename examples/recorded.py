"""Activations recorded elsewhere, such as in JAX, need only numpy to be probed.

python examples/recorded.py recorded.npz
icl-lens probe recorded.npz --k 4,8
"""

import sys

import numpy as np

rng = np.random.default_rng(0)
x = rng.normal(size=(3000, 9, 3))
y = np.einsum("bpd,bd->bp", x, rng.normal(size=(3000, 3)))

# A stand-in for a model: [prompts, positions, width] for each layer, tokens in the order
# x1, y1, x2, y2, … In layer 1, each y token gains its example's product x·y.
layer_0 = np.zeros((3000, 18, 7))
layer_0[:, 0::2, :3], layer_0[:, 1::2, 3] = x, y
layer_1 = layer_0.copy()
layer_1[:, 1::2, 4:] = x * y[..., None]

np.savez(sys.argv[1], x=x, y=y, layer_0=layer_0, layer_1=layer_1, layout="interleaved")
