"""How a provider serves a call: itself, or composed from the ops that it has."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from commkit.backends.base import CommBackend
from commkit.call import Call, Runner
from commkit.group.group import Group

if TYPE_CHECKING:
    from commkit.ops.base import Composition


class Recipe(NamedTuple):
    call: Call
    composition: "Composition | None" = None
    parts: tuple["Recipe", ...] = ()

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

    def bind(self, native: Callable[[Call], Runner], group: Group) -> Runner:
        if not self.composition:
            return native(self.call)
        return self.composition.build(group, *[part.bind(native, group) for part in self.parts])


def recipe_for(
    provider: CommBackend, algorithm: str, call: Call, group: Group, tried: tuple[str, ...] = ()
) -> Recipe | str:
    """Or why there is none. `tried` keeps two ops from being composed of each other."""
    if not (refusal := provider.why_unsupported(call, algorithm, group)):
        return Recipe(call)
    refusals, tried = [refusal], (*tried, call.op)
    for composition in call.operation.compositions(call):
        if not any(part.op in tried for part in composition.parts):
            parts = [recipe_for(provider, algorithm, p, group, tried) for p in composition.parts]
            if not (failed := [part for part in parts if isinstance(part, str)]):
                return Recipe(call, composition, tuple(parts))  # type: ignore[arg-type]
            refusals += failed[0].split(", and ")[:1]
    return ", and ".join(dict.fromkeys(refusals[:2]))
