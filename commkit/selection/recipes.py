"""How a provider serves a call: itself, or composed from the ops that it has."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from commkit.backends.base import CommBackend
from commkit.backends.built_in import BuiltIn
from commkit.core.call import Call, Origin, Runner
from commkit.core.op import OPS, Composition
from commkit.core.shapes import Shape
from commkit.core.wire import has_int8_wire
from commkit.errors import UnsupportedError
from commkit.group.group import Group
from commkit.kernels.launcher import launcher_of


class GroupSite:
    """A group, as a composition sees it."""

    def __init__(self, group: Group, bind: Callable[[Call], Runner]) -> None:
        self._group, self.bind = group, bind
        self.rank, self.device = group.rank, group.device

    def local_kernel(self, call: Call, protocol: str = "none") -> Runner | None:
        return launcher_of(self._group).local(call, protocol)

    def tell_all(self, topic: str, numbers: Shape) -> list[list[int]]:
        return self._group.bootstrap.exchange(topic, numbers)


class Recipe(NamedTuple):
    call: Call
    composition: Composition | None = None
    parts: tuple["Recipe", ...] = ()
    find: "Callable[[Call], Recipe | str] | None" = None  # the same provider's, for another call

    def leaves(self) -> Iterator[Call]:
        """What the provider itself runs."""
        if not self.composition:
            yield self.call
        for part in self.parts:
            yield from part.leaves()

    @property
    def passes(self) -> int:
        own = self.composition.passes if self.composition else 0
        return own + sum(part.passes for part in self.parts)

    def bind(
        self, native: Callable[[Call], Runner], group: Group, origin: Origin | None = None
    ) -> Runner:
        if not self.composition:
            return native(self.call._replace(origin=origin) if origin else self.call)
        origin = origin or self.call.origin

        def bind_later(part: Call) -> Runner:
            assert self.find
            recipe = self.find(part)
            if isinstance(recipe, str):
                raise UnsupportedError(f"{part.op}, a part of {self.call.op}, cannot run: {recipe}")
            return recipe.bind(native, group, origin)

        runners = [part.bind(native, group, origin) for part in self.parts]
        return self.composition.build(GroupSite(group, bind_later), *runners)


def recipe_for(
    provider: CommBackend, algorithm: str, call: Call, group: Group, tried: tuple[str, ...] = ()
) -> Recipe | str:
    """The provider's recipe for the call, or why it has none.

    `tried` keeps two ops from being composed of each other.
    """
    if has_int8_wire(call) and not (isinstance(provider, BuiltIn) and provider.quantises_the_wire):
        refusal: str | None = "it carries an int8 wire as bytes"
    else:
        refusal = provider.why_unsupported(call, algorithm, group)
    if not refusal:
        return Recipe(call)
    refusals, tried = [refusal], (*tried, call.op)
    for composition in OPS[call.op].compositions(call):
        if any(part.op in tried for part in composition.parts):
            continue
        found = [recipe_for(provider, algorithm, part, group, tried) for part in composition.parts]
        failed = [part for part in found if isinstance(part, str)]
        if not failed:
            parts = tuple(part for part in found if isinstance(part, Recipe))
            find = partial(recipe_for, provider, algorithm, group=group, tried=tried)
            return Recipe(call, composition, parts, find)
        refusals.append(failed[0].partition(", and ")[0])
    return ", and ".join(dict.fromkeys(refusals[:2]))
