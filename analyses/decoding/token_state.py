"""Which layers hold a per-token target in the tokens of a role, and whether the model uses it."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pandas as pd

from icl_lens.analyses.analysis import Analysis
from icl_lens.analyses.causal.token_swaps import swap_tokens
from icl_lens.analyses.decisions import Decision
from icl_lens.analyses.decoding import token_verdicts as specs
from icl_lens.analyses.decoding.ladder import SCORE
from icl_lens.analyses.decoding.probing import Probing, leak_check
from icl_lens.analyses.decoding.token_verdicts import PLACE, TOKEN_PROBES, token_verdicts
from icl_lens.errors import InputError, Noted
from icl_lens.memory import GB, require
from icl_lens.probes.budget import DEFAULT_LIMIT_GB, LIBRARIES
from icl_lens.probes.fit.tokens import TokenQuestion, from_own_input, probe_tokens, token_split
from icl_lens.probes.floors.twins import R2_MARGIN, Place, score_twins, where_open
from icl_lens.probes.sources.source import ActivationSource
from icl_lens.probes.subspace import Subspace
from icl_lens.probes.targets.per_token import N_TRIAL, TokenTarget, flattening_note, seems_per_token
from icl_lens.storage.journal import Journal, Keep, Piece, Row
from icl_lens.storage.tables import Tables, assemble

TOKEN_PROBES_LEAK = Decision("token probes leak")
ByLayer = Mapping[int, Sequence[TokenQuestion]]


class TokenProbing(Analysis):
    """Probes at the largest k, which covers the smaller ones, and then swaps, except in `probe`."""

    tables = specs.ALL
    commands = ("probe", "attribute", "report")
    takes = ("max_memory",)

    def applies(self) -> bool:
        """Also computes the targets' values, so that a bad one is refused before any work."""
        self.plan = plan = self.study[Probing].plan
        source, k = plan.source, plan.ks[-1]
        trial = source.prompts(N_TRIAL)
        undeclared = [one for one in plan.targets if seems_per_token(one, trial, k)]
        if not undeclared and not plan.token_targets:
            return False
        split = token_split(plan.split, k, source.d_model)
        self.prompts = source.split_prompts(split, k)
        self.questions, self.described = list[TokenQuestion](), list[Row]()
        ask = partial(TokenQuestion.each, prompts=self.prompts, layout=source.layout, split=split)
        for one in plan.token_targets:
            target = TokenTarget.of(one, trial, k)
            self.questions += ask(target)
            self._describe(target, "token")
        for one in undeclared:  # these are already probed as one vector, so none is refused
            target, scope = TokenTarget.of(replace(one, scope="token"), trial, k), "flattened"
            with suppress(InputError):
                if not (target.sees_later and source.layout.is_causal):
                    self.questions += list(ask(target))
                    scope = "both"
            self._describe(target, scope)
        widths = sum(one.values.shape[-1] for one in self.questions)
        needed = LIBRARIES + split.total * (k + 1) * (40 * source.d_model + 48 * widths)
        limit = (self.options.max_memory or DEFAULT_LIMIT_GB) * GB
        if plan.token_targets:
            advice = "Lower --n-prompts or the largest --k, or raise --max-memory."
            require(needed, "Fitting the per-token probes", advice, limit)
        self.study.settings["token_prompts"] = vars(split)
        return True

    def _describe(self, target: TokenTarget, scope: str) -> None:
        is_hidden = target.sees_later and self.plan.source.layout.is_causal
        nature = {"labels": target.labels, "sees_later": is_hidden}
        self.described.append({"target": target.name, "k": target.k, "scope": scope, **nature})
        if scope != "token":
            note = flattening_note(target.name)
        elif is_hidden:
            note = f"'{target.name}' depends on later points, which its tokens cannot see."
        else:
            return
        self.study.notes.append(note)
        warnings.warn(note, Noted, stacklevel=2)

    def run(self, journal: Journal) -> Iterator[Piece]:
        plan, questions, prompts = self.plan, self.questions, self.prompts
        described = specs.TOKEN_TARGETS.piece(self.described)
        yield described
        if not questions:
            return
        asked = [(one.target.name, one.role, one.target.target.code_digest) for one in questions]
        values = (one.values for one in questions)
        journal = journal.about(asked, questions[0].split, prompts.x, prompts.y, *values)
        own = self._probe(plan.source, dict.fromkeys(plan.layers, questions), "none", journal)
        given = [from_own_input(one, prompts, plan.source.layout) for one in questions]
        scores = pd.DataFrame(
            {**row, "layer": layer}
            for layer in plan.layers
            for row in (*own[layer].rows[TOKEN_PROBES.name], *given)
        )
        pieces = [TOKEN_PROBES.piece(scores)]
        if len(twins := self._twins(scores, journal)):
            means = twins.groupby(PLACE, as_index=False)[SCORE].mean().assign(control="untrained")
            each = specs.TOKEN_TWINS.piece(twins.drop(columns="control"))
            pieces += [each, TOKEN_PROBES.piece(means)]
        yield from pieces
        if self.study.command != "probe":
            yield from self._swaps(assemble("", [described, *pieces], self.tables), own, journal)

    def _probe(
        self, source: ActivationSource, work: ByLayer, control: str, journal: Journal
    ) -> dict[int, Piece]:
        """Returns a piece for each layer in `work`. `control` says whose activations they are."""
        swaps = control == "none" and self.study.command != "probe"

        def fit(layers: list[int], keep: Keep[int]) -> None:
            for layer, stream in source.layers(self.prompts, layers, self.plan.budget.on_disk):
                seed = (self.plan.seed, layer) if swaps else ()
                keep(layer, probe_tokens(stream, work[layer], control, seed))

        names = {n: str((control, n, swaps, [one.key for one in work[n]])) for n in work}
        return journal.each(names, fit, f"Probing the tokens of {source.name}")

    def _twins(self, scores: pd.DataFrame, journal: Journal) -> pd.DataFrame:
        """Returns the twins' scores. One is enough where the token's own input does as well."""
        r2 = scores.pivot(index=PLACE, columns="control", values="r2")
        ours = r2["none"].where(r2["none"] > r2["own_input"] + R2_MARGIN, -math.inf).to_dict()

        def measure(twin: ActivationSource, key: str, places: Collection[Place]) -> list[Row]:
            work = {
                layer: [q for q in self.questions if (q.target.name, layer, q.role) in places]
                for layer in sorted({layer for _, layer, _ in places})
            }
            done = self._probe(twin, work, "untrained", journal.in_common(key))
            return [{**row, "layer": n} for n in work for row in done[n].rows[TOKEN_PROBES.name]]

        source, layers = self.plan.source, self.plan.layers
        rounds = [where_open(ours, len(self.questions))]
        return score_twins(source, self.prompts, layers, measure, rounds, [*PLACE, "r2"]).table

    def _swaps(self, tables: Tables, own: Mapping[int, Piece], journal: Journal) -> Iterator[Piece]:
        """Swaps each target where it is stored."""
        model, stored = self.plan.source.model, token_verdicts(tables).query("verdict == 'stored'")
        for one in self.questions:
            here = stored[(stored["target"] == one.target.name) & (stored["token"] == one.role)]
            subspaces = {n: Subspace.from_tensors(own[n].tensors, one.key) for n in here["layer"]}
            if subspaces:
                work = partial(swap_tokens, model, one, subspaces, self.plan.seed)
                yield journal.once(str(("swap", one.key, list(subspaces))), work)

    @staticmethod
    def decide(tables: Tables) -> Iterator[Piece]:
        if TOKEN_PROBES.name in tables:
            yield specs.TOKEN_VERDICTS.piece(token_verdicts(tables))
            yield leak_check(TOKEN_PROBES_LEAK, TOKEN_PROBES.of(tables))
