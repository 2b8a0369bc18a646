"""From a call to its runner: the best route's provider is set up, and then binds it."""

from collections.abc import Hashable, Iterable
from functools import partial

import torch

from commkit.backends.base import BackendLike
from commkit.backends.built_in import BuiltIn
from commkit.backends.self_test import known_call
from commkit.cases.problem import EXAMPLES, Problem
from commkit.core.caches import BoundedDict
from commkit.core.call import PACKET_BYTES, Binder, Call, Runner
from commkit.core.signature import origin_of
from commkit.core.size_classes import class_key, largest_of_kind, size_classes_up_to
from commkit.errors import ConfigError, UnsupportedError
from commkit.group.group import Group, is_capturing
from commkit.group.resource import Resource
from commkit.kernels import loader
from commkit.selection import calibration, choice, registry, tuning
from commkit.selection.availability import Availability
from commkit.selection.choice import Explanation, Option
from commkit.selection.ranking import Ranking
from commkit.selection.recipes import Recipe
from commkit.selection.tuning import Timings

# The rows and elements of a rank beyond which no kernel changes.
_ANY_ROWS, _ANY_ELEMENTS = 1, 1 << 28


def _nothing(*operands: object) -> None:
    pass


def router_of(group: Group) -> "Router":
    return group.find(Router) or group.resource(Router, lambda: Router(group))


class Router(Resource):
    """Constructing one is collective, and so is the first route through each provider."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._binders: BoundedDict[Hashable, Binder | None] = BoundedDict(4096)  # by size class
        self._limits: tuple[int, int] | None = None
        self._prepared: BoundedDict[Call, None] = BoundedDict(4096)  # kinds
        if group.is_pair:
            self.expect_any_size()
        self.availability = Availability(group, on_change=lambda: self._rank(self.ranking.timings))
        self._rank(self._agree())

    def _agree(self) -> Timings:
        """Exchanges what each rank can use and has measured. Returns the group's timings."""
        group, timings, error = self._group, Timings(), None
        try:
            registry.check_names(group.config)
            timings = tuning.load(group.config.tuning_file, group.topology, registry.labels())
        except ConfigError as fault:
            error = str(fault)
        calibrates = calibration.is_wanted(group) and not timings.curves
        own = {
            "probes": self.availability.probe_all(),
            "has_a_gpu": torch.cuda.is_available(),
            "calibration": calibration.cached_rows(group)
            if calibrates and group.rank == 0
            else None,
        }
        posts = group.agree(
            "choosing providers", {"COMMKIT_TUNING_FILE": timings.digest}, own, error
        )
        self.availability.agree(
            [post["probes"] for post in posts], any(post["has_a_gpu"] for post in posts)
        )
        cached = posts[0]["calibration"]
        self._must_calibrate = calibrates and not cached
        return Timings.of(cached) if cached else timings

    def _rank(self, timings: Timings) -> None:
        known = self.availability
        self.ranking = Ranking(self._group, known.providers, known.unavailable, timings)
        self._binders.clear()

    def set_timeout(self, seconds: float) -> None:
        self._binders.clear()  # their kernels' arguments hold the old one

    def choose(self, call: Call, backend: BackendLike = None) -> Option:
        return self._choose(call, backend)[0]

    def explain(self, call: Call, backend: BackendLike = None) -> Explanation:
        chosen = self.choose(call, backend)
        return self.ranking.explain(call, chosen)

    def bind(self, call: Call, backend: BackendLike = None) -> Runner:
        binder = self._binders.get(class_key(call)) if backend is None else None
        if binder and not self.availability.has_latecomers:
            return binder(call)
        return self._bind_anew(call, backend)

    def _bind_anew(self, call: Call, backend: BackendLike) -> Runner:
        group = self._group
        if not call.numel:
            return self._bind_empty(call, backend)
        if self._must_calibrate and backend is None:
            self._calibrate()
        # A capture can compile nothing, so the next eager call of the class prepares its kind.
        prepares_later = bool(self._limits) and is_capturing(group.device)
        if self._limits and backend is None and not prepares_later:
            self.prepare_like([call])
        chosen, recipe = self._settle(call, backend)
        provider = self.availability.providers[chosen.backend]
        runner = recipe.bind(lambda part: provider.bind(part, chosen.algorithm, group), group)
        group.in_use = True
        serves_the_class = backend is None and chosen == self.ranking.of_class(call)[0]
        if (
            serves_the_class
            and isinstance(provider, BuiltIn)
            and not (recipe.composition or prepares_later)
        ):
            self._binders.keep(class_key(call), provider.binder(call, chosen.algorithm, group))
        return runner

    def _bind_empty(self, call: Call, backend: BackendLike) -> Runner:
        """A call without elements still meets its peers, lest their call be taken for its next.

        A small one stands in for it, whose kernel the set-up has loaded.
        """
        group = self._group
        self._choose(call, backend)
        small = (
            Call("broadcast", torch.uint8, 2, 1, PACKET_BYTES)
            if group.is_pair
            else known_call(group.size)
        )
        try:
            provider = self.availability.providers[self.choose(small, backend).backend]
        except UnsupportedError:  # the provider that was named takes only some ops
            return _nothing
        if not (isinstance(provider, BuiltIn) and provider.checks_calls):
            return _nothing
        meet = self.bind(small._replace(origin=origin_of(call)), backend)
        shape = small.rows, small.columns

        def run(*operands: object) -> None:
            scratch = torch.empty(shape, dtype=small.dtype, device=group.device)
            meet(scratch, scratch)

        return run

    def expect(self, rows: int, elements: int) -> None:
        """From now on, the first call of a kind prepares all its sizes up to these a rank."""
        self._limits = rows, elements
        self._binders.clear()

    def expect_any_size(self) -> None:
        """For a pair or a subgroup, whose sizes no `prepare` knows."""
        if self._group.topology.on_gpu:
            self.expect(_ANY_ROWS, _ANY_ELEMENTS)

    def prepare_like(self, calls: Iterable[Call]) -> None:
        """Prepares each call's kind up to the expected sizes, unless that has been done."""
        assert self._limits
        kinds = dict.fromkeys(largest_of_kind(call, *self._limits) for call in calls)
        new = [kind for kind in kinds if kind not in self._prepared]
        if new:
            self.prepare(new)
            for kind in new:
                self._prepared.keep(kind, None)

    def prepare(self, calls: Iterable[Call]) -> None:
        """Sets up and loads all that these calls need, and all like them with fewer rows."""
        group = self._group
        if self._must_calibrate:
            self._calibrate()
        classes = dict.fromkeys(each for call in calls for each in size_classes_up_to(call))
        settled = [self._settle(call, None) for call in classes]
        seen: set[tuple[str, Call]] = set()

        def bind_part(chosen: Option, part: Call) -> Runner:
            """A composition's parts have finer classes than the whole, so each brings its own."""
            provider = self.availability.providers[chosen.backend]
            if not (group.topology.on_gpu and isinstance(provider, BuiltIn)):
                return _nothing  # only the steps around it have anything to load
            for each in size_classes_up_to(part) if part not in classes else ():
                if (chosen.label, each) not in seen:
                    seen.add((chosen.label, each))
                    if not provider.why_unsupported(each, chosen.algorithm, group):
                        provider.bind(each, chosen.algorithm, group)
            return provider.bind(part, chosen.algorithm, group)

        with loader.together(group):
            for chosen, recipe in settled:
                recipe.bind(partial(bind_part, chosen), group)

    def _calibrate(self) -> None:
        """Runs before the first automatic route or never, since routes in use must not move."""
        self._must_calibrate = False
        if not is_capturing(self._group.device):
            self._admit_latecomers()
            run = calibration.Calibration(self._group, self.availability, self.ranking, self.bind)
            self._rank(run.measure_all())

    def _settle(self, call: Call, backend: BackendLike) -> tuple[Option, Recipe]:
        """The route, once its provider is set up. A third party that nobody named is tested."""
        known = self.availability
        while True:
            chosen, recipe = self._choose(call, backend)
            name = chosen.backend
            works = known.set_up(name)
            if works and not (chosen.forced_by or isinstance(known.providers[name], BuiltIn)):
                key = chosen.label, call.op, call.dtype
                works = known.passes(name, key, partial(self._test, chosen, call))
            if works:
                return chosen, recipe
            variable, _ = self._group.config.preference(call.op)
            known.require_one_listed(variable)

    def _test(self, chosen: Option, call: Call) -> None:
        """Checks a small message, or if the provider takes none, one of the call's size."""
        group, provider = self._group, self.availability.providers[chosen.backend]
        for shape in ((group.size + 1, 256), (call.rows, call.columns)):
            case = EXAMPLES[call.op].workload(*shape, call.dtype, group.size)
            problem = Problem(case, group.size, group.device, any_order=True)
            if not isinstance(choice.serve(provider, chosen.algorithm, problem.call, group), str):
                break
        run = partial(problem.run, group.rank, group, chosen.label)
        group.bootstrap.vote("the known-answer test", lambda: problem.check(group.rank, run()))

    def _choose(self, call: Call, backend: BackendLike) -> tuple[Option, Recipe]:
        self._admit_latecomers()
        named = None if backend is None else self.availability.admit_named(backend)
        return self.ranking.choose(call, named)

    def _admit_latecomers(self) -> None:
        if self.availability.has_latecomers:
            self.availability.admit_latecomers(self.ranking.timings)
