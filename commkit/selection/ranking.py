"""Which route wins: a pure function of the call and of what the ranks have agreed on."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from commkit.backends.base import CommBackend
from commkit.backends.built_in import BuiltIn
from commkit.core.caches import BoundedDict
from commkit.core.call import Call
from commkit.core.size_classes import size_class
from commkit.core.wire import has_int8_wire
from commkit.errors import UnsupportedError
from commkit.group.group import Group
from commkit.selection import choice, registry
from commkit.selection.choice import Explanation, Option
from commkit.selection.recipes import Recipe
from commkit.selection.registry import Named
from commkit.selection.tuning import Timings

CLEAR_WIN = 1.05  # timings of one route differ by a few percent
_FALLBACKS = ("local", "nccl", "gloo")


def _in_order(options: Iterable[Option], forced_by: str | None) -> list[Option]:
    ordered = sorted(options, key=Option.sort_key)
    return [replace(option, forced_by=forced_by) for option in ordered] if forced_by else ordered


class Ranking:
    """It sends nothing, and holds until a provider comes or goes or the timings change."""

    def __init__(
        self,
        group: Group,
        providers: Mapping[str, CommBackend],
        unavailable: Mapping[str, str | None],
        timings: Timings,
    ) -> None:
        self._group, self._providers, self._unavailable = group, providers, unavailable
        self.timings = timings
        self._by_class: BoundedDict[tuple[Call, Named | None], list[Option]] = BoundedDict(2048)

    def options(self, call: Call, name: str, algorithm: str | None = None) -> list[Option]:
        """Each way in which one provider might serve the call, with its time or its refusal."""
        provider = self._providers[name]
        algorithms = (algorithm,) if algorithm else provider.algorithms
        if reason := self._unavailable[name]:
            return [Option(name, each, reason) for each in algorithms]
        return [
            choice.weigh(name, provider, each, call, self._group, self.timings)
            for each in algorithms
        ]

    def of_class(self, call: Call, named: Named | None = None) -> list[Option]:
        """The routes for the call's size class, best first."""
        key = size_class(call), named
        return self._by_class.get(key) or self._by_class.keep(key, self._order(*key))

    def choose(self, call: Call, named: Named | None = None) -> tuple[Option, Recipe]:
        """The first route of its class that takes this very call."""
        refused = []
        for option in self.of_class(call, named):
            provider = self._providers[option.backend]
            recipe = self._unavailable[option.backend] or choice.serve(
                provider, option.algorithm, call, self._group
            )
            if not isinstance(recipe, str):
                return option, recipe
            refused.append(replace(option, refusal=recipe))
        who = f"{call.op} cannot run on" if named else f"no provider can run this {call.op}:"
        raise UnsupportedError(f"{who} {choice.refusals(refused)}")

    def explain(self, call: Call, chosen: Option) -> Explanation:
        options = self._all_options(size_class(call))
        left_out = {o.label: reason for o in options if (reason := self._why_left_out(o))}
        return choice.explanation(chosen, options, left_out, has_int8_wire(call))

    def contenders(self, call: Call) -> list[Option]:
        """The routes that a measurement could put first. None where an override decides."""
        _, listed = self._group.config.preference(call.op)
        if listed and listed[0] != "auto":
            return []
        distinct: dict[object, Option] = {}
        for option in _in_order(self._all_options(size_class(call)), None):
            if option.us is None or self._why_left_out(replace(option, measured=True)):
                continue
            provider = self._providers[option.backend]
            if not isinstance(provider, BuiltIn) or provider.could_win(self._group):
                distinct.setdefault((option.backend, option.us), option)  # names may share a kernel
        chosen, _ = self.choose(call)
        return list({option.label: option for option in (*distinct.values(), chosen)}.values())

    def _all_options(self, largest: Call) -> list[Option]:
        return [option for name in self._unavailable for option in self.options(largest, name)]

    def _order(self, largest: Call, named: Named | None) -> list[Option]:
        if named:
            return _in_order(self.options(largest, *named), "the backend argument")
        variable, listed = self._group.config.preference(largest.op)
        preferred: list[Option] = []
        for entry in listed:
            if entry != "auto":
                preferred += _in_order(self.options(largest, *registry.parse(entry)), variable)
        is_closed = bool(listed) and "auto" not in listed
        registered = [name for name in self._unavailable if name in registry.providers()]
        rest = [
            option
            for name in (_FALLBACKS if is_closed else registered)
            for option in self.options(largest, name)
            if not self._why_left_out(option)
        ]
        rest = _in_order(rest, variable if is_closed else None)
        return preferred + self._unless_unclear(largest, rest)

    def modelled(self, call: Call) -> Option:
        """The route that the call would take if nothing had been measured."""
        return self._by_the_model.choose(call)[0]

    @cached_property
    def _by_the_model(self) -> "Ranking":
        return Ranking(self._group, self._providers, self._unavailable, Timings())

    def _unless_unclear(self, largest: Call, options: list[Option]) -> list[Option]:
        """Puts the model's choice first again, unless a measured route beats it clearly."""
        if not options or not options[0].measured:
            return options
        label = self._by_the_model.of_class(largest)[0].label
        for option in options:
            if option.label == label and option.measured and option.us and options[0].us:
                is_clear = options[0].us * CLEAR_WIN < option.us
                return options if is_clear else [option, *[o for o in options if o is not option]]
        return options

    def _why_left_out(self, option: Option) -> str | None:
        if self._unavailable[option.backend]:  # it is listed for the sake of its reason
            return None
        is_proven = option.measured or option.backend in self._proven
        return choice.why_left_out(self._providers[option.backend], option, self._group, is_proven)

    @cached_property
    def _proven(self) -> set[str]:
        """The providers that may serve the ops that were not measured, having won one that was."""
        winners = self.timings.winners(CLEAR_WIN)
        ours = {name: each for name, each in self._providers.items() if isinstance(each, BuiltIn)}
        return {name for name in winners if name in ours and ours[name].could_win(self._group)}
