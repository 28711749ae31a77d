"""The grammar: rules that are made of parts, and are named by the parts that they have.

Each point scores the examples that it sees, turns the scores into weights, and moves its answer by
the weighted sum of their residuals. docs/extraction.md defines the parts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from icl_lens.analyses.programs.rules import expressions as e
from icl_lens.analyses.programs.rules import family
from icl_lens.analyses.programs.rules.family import NAMING_PART, PART, Constant, Family, Register
from icl_lens.analyses.programs.rules.masked import MaskedPrompts
from icl_lens.analyses.programs.rules.written import Assignment, Rule, a, f, m, r, s, u, x, y

VECTORS = {"x": x, "u": u}
NORMS = {"1": e.ONE, "xx": e.own_dot(x, x), "uu": e.own_dot(u, u)}
NORMS["ux"] = e.absolute(e.own_dot(u, x))
POWERS = {"distance": 1, "squared-distance": 2}
OF_NORMS = ("r_weight", "growth", "crowding", "misfit")
REFINEMENTS = (*OF_NORMS, "decay")
OF_QUERIES = ("own-query", "late-query")
"""In an encoder, the query may have its own constants, or read the examples after their update."""


@dataclass(frozen=True)
class Parts(Rule):
    vectors: str = "xx"
    """The query's and the key's: each is x or u."""
    norm: str = "1"
    """The two vectors whose product divides a key, if the link is linear."""
    score: str = "product"
    link: str = "linear"
    """`linear`, `exp` or `softmax`."""
    extras: frozenset[str] = frozenset()
    """`momentum`, `tanh`, `damped` for a softmax, `labels` for one that reads no residuals, and
    any of `OF_QUERIES` and `REFINEMENTS`."""

    @classmethod
    def of(cls, words: str) -> Self:
        """Reads the words that `parts` gives. Those after the first may be left out."""
        first, *rest = words.split()
        score, link, *extras = rest or ("product", "linear")
        return cls(first[:2], first[3:], score, link, frozenset(extras))

    @property
    def parts(self) -> str:
        return " ".join(
            [f"{self.vectors}/{self.norm}", self.score, self.link, *sorted(self.extras)]
        )

    @property
    def moves(self) -> bool:
        """Whether u moves, which it does only if something reads it."""
        return "u" in self.vectors + self.norm

    @property
    def name(self) -> str:
        if self.link == "softmax":
            return "smoother" if "labels" in self.extras else "softmax-gd"
        if self.link == "exp":
            return "kernel-gd"
        if self.squashes:
            return "logistic-gd"
        if self.moves:
            return "gd++" if self.norm == "1" else "gram-schmidt"
        return "momentum" if "momentum" in self.extras else "gd"

    @property
    def registers(self) -> Sequence[Register]:
        return [*[family.U] * self.moves, *[family.LAST_STEP] * ("momentum" in self.extras)]

    @property
    def form(self) -> str:
        """In an encoder, GD++ gives the same answers whether its query or its key is u."""
        return super().form + (self.vectors if self.name == "gd++" else "")

    @property
    def shared(self) -> Sequence[str]:
        return [name for name in REFINEMENTS if name in self.extras]

    @property
    def squashes(self) -> bool:
        return "tanh" in self.extras

    @property
    def prices(self) -> Mapping[str, float]:
        has = {"u": self.moves, "norm": self.norm != "1", "residuals": self.name == "softmax-gd"}
        has |= {part: part in self.extras for part in ("momentum", "tanh", "damped")}
        naming = {part: NAMING_PART for part, is_there in has.items() if is_there}
        return dict.fromkeys(sorted(self.extras - {"labels"}), PART) | naming

    def suited_to(self, masked: MaskedPrompts, n_steps: int) -> Self | None:
        return self if masked.has_signs or not self.squashes else None

    def _but(self, *toggled: str, **fields: Any) -> "Parts":
        """Returns the rule with these extras added or dropped, and these fields changed."""
        new = replace(self, extras=self.extras ^ set(toggled), **fields)
        void = {*OF_NORMS} if new.norm == "1" else set()
        void |= set() if new.link == "softmax" else {"damped", "labels"}
        return replace(new, extras=new.extras - void)

    def drops(self) -> Mapping[str, Family]:
        found = {part: self._but(part) for part in sorted(self.extras - {"labels"})}
        if self.moves:
            found["u"] = self._but(vectors="xx", norm="1" if self.norm == "1" else "xx")
        if self.norm != "1":
            found["norm"] = self._but(norm="1")
        if self.name == "softmax-gd":
            found["residuals"] = self._but("labels")
        if "damped" in self.extras:
            found["sum"] = self._but(link="exp")
        return found

    def changes(self, masked: MaskedPrompts) -> Mapping[str, Family]:
        is_linear, found = self.link == "linear", dict[str, Family]()
        if self.moves:
            found |= {one: self._but(vectors=one) for one in ("uu", "ux", "xu")}
        else:
            found["uu"] = self._but(vectors="uu", norm=self.norm.replace("x", "u"))
        if is_linear:
            found |= {f"/{n}": self._but(norm=n) for n in (("uu", "ux") if self.moves else ("xx",))}
        else:
            found |= {score: self._but(score=score) for score in ("product", *POWERS)}
            found |= {link: self._but(link=link) for link in ("exp", "softmax")}
        offered = ["momentum", *["tanh"] * masked.has_signs, *["damped"] * (self.link == "softmax")]
        offered += [] if masked.is_causal else OF_QUERIES
        offered += OF_NORMS if self.norm != "1" else []
        for part in [*offered, *["decay"] * masked.is_causal]:
            if part not in self.extras and (masked.is_causal or part != "growth"):
                found[part] = self._but(part)
        if "labels" in self.extras:
            found["residuals"] = self._but("labels")
        return {name: one for name, one in found.items() if one != self}

    def constants(self, masked: MaskedPrompts) -> dict[str, Constant]:
        """`r_weight` acts as a LayerNorm would, and `crowding` as a softmax's denominator would."""
        found = self._of_weights(masked)
        rate = found.pop("rate")
        rate_x = rate if self.norm != "1" else replace(rate, start=rate.start / 4)
        found = {**({"rate_x": rate_x} if self.moves else {}), "rate_y": rate, **found}
        if "own-query" in self.extras:
            found["query_rate"] = Constant(1.0)
            found |= {"query_length": Constant(1.0)} if "length" in found else {}
        power, weight = family.EXPONENT, family.residual_weight(masked)
        optional = {"momentum": Constant(0.2, 0.3, 0), "crowding": Constant(0.0, 0.15, 0)}
        optional |= {"r_weight": weight, "misfit": weight, "growth": power, "decay": power}
        return found | {name: kind for name, kind in optional.items() if name in self.extras}

    def _of_weights(self, masked: MaskedPrompts) -> dict[str, Constant]:
        """Returns the constants of aᵢⱼ, and as `rate` one that is stable with them."""
        if self.link == "linear":
            safe, size = masked.safe_rate, masked.size
            if self.norm == "1":
                return {"rate": Constant(safe, safe / 4, 0)}
            return {"rate": Constant(2 * size * safe, 0.1, 0), "damping": Constant(size / 2)}
        is_product = self.score == "product"
        length = Constant(masked.size**0.5 if is_product else masked.spread / 2)
        total = 1 + masked.k * (1 if is_product else 0.25)  # about a row's sum of exp(s)
        rate = 0.7 / total if self.link == "exp" else 0.7
        damping = {"damping": Constant(total / 10)} if "damped" in self.extras else {}
        return {"rate": Constant(rate, rate / 4, 0), "length": length, **damping}

    def update(self, c: Mapping[str, e.Expression]) -> list[Assignment]:
        def residual(of: e.Expression) -> e.Expression:
            return y if "labels" in self.extras else y - (e.tanh(of) if self.squashes else of)

        def for_query(name: str) -> e.Expression:
            return e.ONE if c[name] is e.ZERO else c[name] ** e.IS_QUERY

        step = c["momentum"] * m + c["rate_y"] * e.weighted_sum(a, r)
        late = c["rate_y"] * e.IS_QUERY * e.weighted_sum(a, residual(f + m) - r)
        return [
            (r, residual(f)),
            *self._weights(c, c["length"] * for_query("query_length")),
            (a, a * e.I_OVER_D ** -c["decay"] * for_query("query_rate")),
            (u, e.less_weighted_sum(u, c["rate_x"], a)),
            (m, step),
            (m, m + late if "late-query" in self.extras else m),
            (f, f + m),
        ]

    def _weights(self, c: Mapping[str, e.Expression], length: e.Expression) -> list[Assignment]:
        p, q = (VECTORS[name] for name in self.vectors)
        if self.link == "linear":
            size = NORMS[self.norm]
            norm = size + c["r_weight"] * e.square(r) + c["damping"] * e.I_OVER_D ** c["growth"]
            norm = (e.ONE if size is e.ONE else e.at_j(norm)) + c["misfit"] * e.mean_seen(
                e.square(r)
            )
            return [
                (a, e.visible(e.dot(p, q, over=norm))),
                (a, a / (e.ONE + c["crowding"] * e.sum_over_j(e.absolute(a)))),
            ]
        if self.score == "product":
            scores = e.dot(p, q) / e.square(length)
        else:
            power = POWERS[self.score]
            scale = e.TWO * e.square(length) if power == 2 else length
            scores = -(e.distance(p, q, power) / scale)
        softmax = e.normalised(a, c["damping"]) if self.link == "softmax" else a
        return [(s, scores), (a, e.visible(e.exp(s))), (a, softmax)]
