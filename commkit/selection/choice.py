"""Which provider and algorithm serve a call: a pure function of what the ranks agreed on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from commkit.backends import cost
from commkit.backends.base import CommBackend
from commkit.backends.composed import collectives_in
from commkit.call import Call, Kind
from commkit.group.group import Group
from commkit.selection.tuning import Timings


@dataclass(frozen=True)
class Option:
    backend: str
    algorithm: str
    refusal: str | None = None
    us: float | None = None  # None: it runs only when named
    measured: bool = False
    composed: bool = False  # the fusion runs around the provider's plain collective

    @property
    def label(self) -> str:
        return f"{self.backend}:{self.algorithm}"

    @property
    def rank(self) -> tuple[bool, float]:
        """A measurement and an estimate are on different scales, so measured options come first."""
        return not self.measured, math.inf if self.us is None else self.us


@dataclass(frozen=True)
class Explanation:
    """The route of a call, and why each other lost. Print it."""

    backend: str
    algorithm: str
    reasons: Mapping[str, str]

    def __str__(self) -> str:
        width = max(map(len, self.reasons))
        return "\n".join(f"{label:{width}}  {reason}" for label, reason in self.reasons.items())

    __repr__ = __str__


def weigh(
    name: str, provider: CommBackend, algorithm: str, call: Call, group: Group, timings: Timings
) -> Option:
    option, parts = Option(name, algorithm), [call]
    refusal = provider.why_unsupported(call, algorithm, group)
    if refusal and (call.fusion or call.kind == Kind.QK_NORM):
        option, parts = replace(option, composed=True), collectives_in(call)
        refusals = (provider.why_unsupported(part, algorithm, group) for part in parts)
        refusal = next(filter(None, refusals), None)
    exact = all(provider.is_exact(part, algorithm) for part in parts)
    if not refusal and group.config.deterministic and not exact:
        refusal = "it adds in an order of its own, and COMMKIT_DETERMINISTIC is set"
    if refusal:
        return replace(option, refusal=refusal)

    estimates = [provider.estimate_us(part, algorithm, group) for part in parts]
    if None in estimates:
        return option
    # Tuning covers ordinary tensors, so the model alone says whether the direct path pays.
    if not call.direct and (measured := timings.lookup_us(call, option.label)) is not None:
        return replace(option, us=measured, measured=True)
    total = sum(estimate or 0.0 for estimate in estimates)
    return replace(option, us=total + 2 * cost.local_pass_us(call) * option.composed)


def best(options: list[Option]) -> Option | None:
    return min((o for o in options if not o.refusal), key=lambda o: o.rank, default=None)


def refusals(options: list[Option]) -> str:
    by_reason = {(option.backend, option.refusal): None for option in options}
    return "; ".join(f"{backend}: {refusal}" for backend, refusal in by_reason)


def explanation(chosen: Option, options: list[Option], forced_by: str | None) -> Explanation:
    def time_of(option: Option) -> str:
        source = "measured" if option.measured else "by the model"
        return "" if option.us is None else f", {option.us:.1f} us {source}"

    reasons = {chosen.label: f"chosen{f' by {forced_by}' if forced_by else ''}{time_of(chosen)}"}
    for option in sorted(options, key=lambda option: option.rank):
        if option.refusal:
            reason = f"cannot: {option.refusal}"
        elif option.us is None:
            reason = "runs only when named"
        else:
            reason = ("not asked for" if forced_by else "no faster") + time_of(option)
        reasons.setdefault(option.label, reason)
    return Explanation(chosen.backend, chosen.algorithm, reasons)
