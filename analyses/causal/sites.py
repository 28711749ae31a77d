"""What is fitted at single tokens before any intervention: label lenses, subspaces and erasers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from concept_erasure import LeaceEraser
from jaxtyping import Float
from torch import Tensor

from icl_lens.analyses.analysis import Analysis
from icl_lens.analyses.decoding.decodability import tokens_that_hold
from icl_lens.analyses.decoding.probing import PROBE_VERDICTS, Probing
from icl_lens.analyses.decoding.roles import ROLES, positions_of
from icl_lens.models.interface import Model
from icl_lens.probes.fit.ridge import fit_affine
from icl_lens.probes.fit.splits import Split
from icl_lens.probes.sources.kept import KeptTokens, Positions
from icl_lens.probes.subspace import Subspace
from icl_lens.seeds import seeded
from icl_lens.stats.scores import Scorer
from icl_lens.storage.journal import Journal, Keep, Piece
from icl_lens.storage.tables import Tables, TableSpec
from icl_lens.tasks.prompts import Prompts
from icl_lens.tasks.target import Target
from icl_lens.threads import side_by_side

ERASERS, ERASER_PARTS = ("target", "random"), ("proj_left", "proj_right", "bias")
Tensors = dict[str, Tensor]

LENS = TableSpec(
    "lens", "How well each layer's label lens gives y", "model* layer* k* r2 low high mse"
)


@dataclass(frozen=True)
class Site:
    """A token to intervene at, or all tokens of a role, in one layer after k examples."""

    k: int
    layer: int
    name: str
    positions: tuple[int, ...]
    holds: tuple[str, ...] = ()
    """The targets that can be decoded from it."""

    @property
    def tokens(self) -> tuple[int, tuple[int, ...]]:
        return self.layer, self.positions

    def key(self, target: str) -> str:
        """Returns the name, within its layer, of what was fitted here for `target`."""
        return f"{self.k}/{','.join(map(str, self.positions))}/{target}"


@dataclass(frozen=True)
class Fitted:
    """Each layer's label lenses, subspaces and erasers, and what they were fitted on."""

    pieces: Sequence[Piece]
    prompts: Prompts
    split: Split
    sites: Sequence[Site]

    def lens(self, layer: int, k: int) -> Float[Tensor, " d_model"]:
        return self.pieces[layer].tensors[f"lens/{k}"]

    def held_out_answers(self, layer: int) -> Float[Tensor, "batch k"]:
        """Returns the lens's predictions on the validation prompts, then on the test prompts."""
        return self.pieces[layer].tensors["answers"]

    def subspace(self, site: Site, target: str) -> Subspace:
        return Subspace.from_tensors(self.pieces[site.layer].tensors, site.key(target))

    def erased(self, resid: Tensor, site: Site, target: str) -> Iterator[Tensor]:
        """Yields `resid` with the target erased, and then with as many chance directions erased."""
        tensors, key = self.pieces[site.layer].tensors, site.key(target)
        units = self.subspace(site, target).units.to(resid.device)
        for kind in ERASERS:
            parts = (tensors[f"{part}/{kind}/{key}"].to(units) for part in ERASER_PARTS)
            yield LeaceEraser(*parts)(resid / units) * units


class Sites(Analysis):
    """Fits what the later analyses of `attribute` share."""

    tables = (LENS,)
    commands = ("attribute", "report")
    fitted: Fitted
    journal: Journal
    """It has the key of the probes' journal, for work that builds on these fits."""

    def run(self, journal: Journal) -> Sequence[Piece]:
        model, probing = self.study.source.model, self.study[Probing]
        plan, sites = probing.plan, list(_sites(model, self.study.tables))
        self.journal = probing.probed.journal.about(sites)
        fitter = SiteFitter(probing.kept, plan.targets, sites, plan.budget.n_workers)
        self.fitted = fitter.fit(self.journal)
        return self.fitted.pieces


def _sites(model: Model, tables: Tables) -> Iterator[Site]:
    """Yields the query and the last label, and the best token and each role that holds a target."""
    holding = tokens_that_hold(tables).groupby(["k", "layer", "token"])["target"]
    held = {site: tuple(sorted(set(targets))) for site, targets in holding}
    linear = PROBE_VERDICTS.of(tables).query("head == 'linear'")
    for (k, layer), places in linear.groupby(["k", "layer"]):
        tokens = model.token_map(k)
        names = {*(tokens.names[end] for end in tokens.ends), *places.query("single")["token"]}
        names |= {role for role in ROLES.values() if (k, layer, role) in held}
        for positions, name in sorted((positions_of(name, tokens), name) for name in names):
            yield Site(int(k), int(layer), name, positions, held.get((k, layer, name), ()))


@dataclass(frozen=True)
class SiteFitter:
    """Fits a label lens at every layer, and a subspace for each of `targets` at each of `sites`."""

    tokens: KeptTokens
    targets: Sequence[Target] = ()
    sites: Sequence[Site] = ()
    n_workers: int = 1

    def fit(self, journal: Journal) -> Fitted:
        passes = [self._one_pass(ks, journal.about(ks)) for ks in self.tokens.passes]
        pieces = [_joined([one[layer] for one in passes]) for layer in passes[0]]
        return Fitted(pieces, self.tokens.prompts, self.tokens.split, self.sites)

    def _one_pass(self, ks: Sequence[int], journal: Journal) -> dict[int, Piece]:
        source = self.tokens.source
        queries = {k: (source.layout.token_map(k).query,) for k in ks}

        def sites_at(layer: int) -> list[Site]:
            return [one for one in self.sites if one.layer == layer and one.k in ks]

        def fit(layers: list[int], keep: Keep[int]) -> None:
            fitting = self.tokens.prompts[self.tokens.split.fit]
            values = {k: {one.name: one(fitting, k) for one in self.targets} for k in ks}

            def fit_layer(layer: int, tokens: Mapping[Positions, Tensor]) -> None:
                lenses = _joined([self._lens(tokens[queries[k]][:, 0], layer, k) for k in ks])
                tensors = dict(lenses.tensors)
                for site in sites_at(layer):
                    tensors |= self._subspaces(tokens[site.positions], site, values[site.k])
                keep(layer, Piece(lenses.rows, tensors))

            wanted = {n: {*queries.values(), *(s.positions for s in sites_at(n))} for n in layers}
            jobs = (partial(fit_layer, *one) for one in self.tokens.layers(ks, wanted))
            side_by_side(jobs, self.n_workers)

        names = {layer: f"sites/{layer}" for layer in range(source.n_layers + 1)}
        return journal.each(names, fit, "Fitting lenses and subspaces")

    def _lens(self, query: Tensor, layer: int, k: int) -> Piece:
        split, truth = self.tokens.split, self.tokens.prompts.clean[:, k : k + 1]
        lens = fit_affine(query, truth, split.fit, split.validation)
        answers = lens(query[split.n_fit :])
        [score] = Scorer(truth[split.test])(answers[None, split.n_validation :])
        tensors = {f"lens/{k}": lens.weight[:, 0], "answers": answers}
        return Piece({LENS.name: [{"layer": layer, "k": k, **score}]}, tensors)

    def _subspaces(self, tokens: Tensor, site: Site, values: Tensors) -> Tensors:
        """The tokens of a role share one fit, in which each prompt contributes one of them."""
        rows = torch.arange(self.tokens.split.n_fit, device=tokens.device)
        resid = tokens[rows, rows % len(site.positions)]
        tensors: Tensors = {}
        for name, value in values.items():
            key = site.key(name)
            generator = seeded(self.tokens.source.seed, "matched", site.layer, key)
            subspace = Subspace.fit(resid, value, generator)
            tensors |= subspace.tensors(key)
            if name in site.holds:
                tensors |= _erasers(resid / subspace.units, value, key)
        return tensors


def _erasers(resid: Tensor, values: Tensor, key: str) -> Tensors:
    """Returns the target's eraser, and a control that is fitted to other prompts' values."""
    standard, tensors = values.double() - values.double().mean(0), Tensors()
    standard /= standard.std(0).clamp(min=1e-300)
    for kind, concept in zip(ERASERS, (standard, standard.roll(1, dims=0)), strict=True):
        eraser = LeaceEraser.fit(resid, concept, svd_tol=1e-4)
        tensors |= {f"{part}/{kind}/{key}": getattr(eraser, part) for part in ERASER_PARTS}
    return tensors


def _joined(parts: Sequence[Piece]) -> Piece:
    """Returns one layer's pieces for several k as one, with the lenses' answers side by side."""
    tensors = {name: value for part in parts for name, value in part.tensors.items()}
    tensors["answers"] = torch.cat([part.tensors["answers"] for part in parts], dim=1)
    return Piece({LENS.name: [row for part in parts for row in part.rows[LENS.name]]}, tensors)
