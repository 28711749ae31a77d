"""The rival that solves a kernel regression afresh at each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from icl_lens.analyses.programs.rules.family import Constant, Constants, Family, Register, State
from icl_lens.analyses.programs.rules.grammar import POWERS
from icl_lens.analyses.programs.rules.masked import MaskedPrompts


@dataclass(frozen=True)
class KernelRidge(Family):
    """With K + λI = LLᵀ, the first rows of L⁻¹ solve each shorter context, so one factorisation
    serves every point. An example's residual is then λ times its dual weight."""

    score: str = "squared-distance"
    solves = True

    @property
    def name(self) -> str:
        return "kernel-ridge"

    @property
    def parts(self) -> str:
        return f"{self.name} {self.score}"

    @property
    def registers(self) -> Sequence[Register]:
        return ()

    def changes(self, masked: MaskedPrompts) -> Mapping[str, Family]:
        return {score: KernelRidge(score) for score in POWERS if score != self.score}

    def constants(self, masked: MaskedPrompts) -> dict[str, Constant]:
        return {"length": Constant(0.6 * masked.spread), "damping": Constant(0.2, least=1e-6)}

    def step(self, masked: MaskedPrompts, state: State, constants: Constants) -> State:
        k, power = masked.k, POWERS[self.score]
        kernel = (masked.distances.double() / constants["length"]).pow_(power).div_(-power).exp_()
        among = kernel[..., :k] + constants["damping"] * torch.eye(k).to(kernel)
        both = torch.cat([kernel, masked.y[:, :k, None]], dim=-1)
        solved = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(among).L, both, upper=False)
        answers = solved[..., -1:].mT @ (solved[..., :-1] * masked.sees.T[:k])
        return {"answer": answers[:, 0].float()}

    def formula(self, names: Sequence[str]) -> list[str]:
        scaled = "‖xᵢ − xⱼ‖ / length" if POWERS[self.score] == 1 else "‖xᵢ − xⱼ‖² / (2 length²)"
        return [f"Kᵢⱼ = exp (−{scaled})", "fᵢ = Σⱼ Kᵢⱼ ((K + damping I)⁻¹ y)ⱼ"]

    def code(self, names: Sequence[str]) -> tuple[list[str], list[str]]:
        power = POWERS[self.score]
        return ["apart = np.linalg.norm(x[:, :, None] - x[:, None], axis=-1)"], [
            f"K = np.exp(-((apart / length) ** {power}) / {power})",
            "L = np.linalg.cholesky(K + damping * np.eye(len(sees)))  # it solves every prefix",
            "V, z = np.linalg.solve(L, K), np.linalg.solve(L, y[..., None])",
            "answer = ((sees * V.mT) @ z)[..., 0]",
        ]
