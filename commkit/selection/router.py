"""A group's agreement on its providers, and the routes that follow from it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch

from commkit import _torch
from commkit.backends.base import BuiltIn, CommBackend
from commkit.call import Binder, Call, Runner, class_key, grown, size_class, size_classes_up_to
from commkit.cases import Problem
from commkit.config import log
from commkit.errors import ConfigError, UnsupportedError
from commkit.group.bootstrap import by_rank
from commkit.group.group import Group, Resource, is_capturing, refuse_during_capture
from commkit.kernels import loader
from commkit.selection import calibration, choice, registry, tuning
from commkit.selection.choice import Explanation, Option
from commkit.selection.recipes import Recipe

BackendLike = str | CommBackend | None
_ANY_SIZE = 1, 1 << 28  # beyond this size no kernel changes
_FALLBACKS = ("local", "nccl", "gloo")


def _nothing(*operands: object) -> None:
    pass


def router_of(group: Group) -> "Router":
    return group.find(Router) or group.resource(Router, lambda: Router(group))


def check_backend(backend: BackendLike) -> BackendLike:
    """The argument in its usual form, with None for automatic selection. Nothing is sent."""
    if backend is None:
        return None
    if isinstance(backend, CommBackend):
        return None if backend.name == "auto" else backend
    if not isinstance(backend, str):
        raise TypeError(
            f"backend must be None, a provider's name or a CommBackend, not {backend!r}"
        )
    if backend.strip().lower() == "auto":
        return None
    try:
        registry.parse(backend)
    except ValueError as error:
        raise ValueError(f"backend: {error}") from None
    return backend


class Router(Resource):
    """Constructing one is collective, and so is the first route through each provider."""

    def __init__(self, group: Group) -> None:
        self._group, config = group, group.config
        self._providers = dict(registry.providers())
        self._ready: set[object] = set()  # providers that are set up, and tests that they passed
        self._rankings: dict[object, list[Option]] = {}  # by size class and backend argument
        self._binders: dict[object, Binder | None] = {}  # of automatic routes, by size class
        self._limits: tuple[int, int] | None = None
        if group.is_link:
            self.expect_any_size()
        self._prepared: set[Call] = set()
        self._registered, self._has_lost_one = len(self._providers), False
        self._timings, error = tuning.Timings(), None
        try:
            self._check_names()
            self._timings = tuning.load(config.tuning_file, group.topology, registry.labels())
        except ConfigError as fault:
            error = str(fault)
        own = {name: self._probe(name) for name in self._providers}
        settings = {"COMMKIT_TUNING_FILE": self._timings.digest}
        calibrates = calibration.is_wanted(group) and not self._timings.curves
        cached = calibration.cached_rows(group) if calibrates and group.rank == 0 else None
        post = [own, torch.cuda.is_available(), cached]
        probes, have_gpus, caches = zip(
            *group.agree("choosing providers", settings, post, error), strict=True
        )
        self._must_calibrate = calibrates and not caches[0]
        if caches[0]:
            self._timings = tuning.Timings.of(caches[0])

        absent = "it is not installed or registered"
        self._providers = {n: p for n, p in self._providers.items() if all(n in r for r in probes)}
        self.unavailable = {
            name: self._summary([reasons.get(name, absent) for reasons in probes]) for name in own
        }
        # Providers named for the GPU are no mistake where only these tensors are on the CPU.
        self._strict = group.topology.on_gpu or not any(have_gpus)
        for variable in config.preferences:
            self._require_one_listed(variable)

    def available(self) -> list[str]:
        for name, provider in registry.providers().items():
            self._admit(name, provider)
        return [name for name, reason in self.unavailable.items() if not reason]

    def options(self, call: Call, name: str, algorithm: str | None = None) -> list[Option]:
        provider = self._providers.get(name) or registry.providers()[name]
        algorithms = (algorithm,) if algorithm else provider.algorithms
        if reason := self.unavailable[name]:
            return [Option(name, each, reason) for each in algorithms]
        return [
            choice.weigh(name, provider, a, call, self._group, self._timings) for a in algorithms
        ]

    def choose(self, call: Call, backend: BackendLike = None) -> Option:
        return self._choose(call, backend)[0]

    def explain(self, call: Call, backend: BackendLike = None) -> Explanation:
        chosen, largest = self.choose(call, backend), size_class(call)
        options = [option for name in self.unavailable for option in self.options(largest, name)]
        left_out = {o.label: reason for o in options if (reason := self._why_left_out(o))}
        return choice.explanation(chosen, options, left_out)

    def bind(self, call: Call, backend: BackendLike = None) -> Runner:
        binder = backend is None and self._binders.get(class_key(call))
        if binder and self._registered == len(registry.providers()):
            return binder(call)
        return self._bind_anew(call, backend)

    def _bind_anew(self, call: Call, backend: BackendLike) -> Runner:
        if not call.numel:
            self._choose(call, backend)
            return _nothing
        if self._must_calibrate and backend is None:
            self._calibrate()
        is_put_off = bool(self._limits) and is_capturing(self._group.device)
        if self._limits and backend is None and not is_put_off:
            self.prepare_like([call])
        chosen, recipe = self._settle(call, backend)
        provider, group = self._providers[chosen.backend], self._group
        runner = recipe.bind(lambda part: provider.bind(part, chosen.algorithm, group), group)
        group.in_use = True
        ranking = self._rankings.get((size_class(call), None), [])
        is_first = backend is None and [chosen] == ranking[:1]
        if is_first and not (recipe.composition or is_put_off) and isinstance(provider, BuiltIn):
            self._binders[class_key(call)] = provider.binder(call, chosen.algorithm, group)
        return runner

    def expect(self, rows: int, elements: int) -> None:
        """From now on, the first call of a kind prepares all its sizes up to these a rank."""
        self._limits = rows, elements
        self._binders.clear()

    def expect_any_size(self) -> None:
        """For a link or a subgroup, whose sizes no `prepare` knows."""
        if self._group.topology.on_gpu:
            self.expect(*_ANY_SIZE)

    def prepare_like(self, calls: Iterable[Call]) -> None:
        assert self._limits
        if new := {
            c: None for call in calls if (c := grown(call, *self._limits)) not in self._prepared
        }:
            self._prepared.update(new)
            self.prepare(new)

    def prepare(self, calls: Iterable[Call]) -> None:
        """Sets up and loads all that these calls need, and all like them with fewer rows."""
        if self._must_calibrate:
            self._calibrate()
        classes = dict.fromkeys(each for call in calls for each in size_classes_up_to(call))
        routes, seen = [self._settle(call, None) for call in classes], set[object]()

        def bind_part(chosen: Option, part: Call) -> Runner:
            """A composition's parts have finer classes than the whole, so each brings its own."""
            provider, group = self._providers[chosen.backend], self._group
            for each in size_classes_up_to(part) if part not in classes else ():
                if (chosen.label, each) not in seen:
                    seen.add((chosen.label, each))
                    if not provider.why_unsupported(each, chosen.algorithm, group):
                        provider.bind(each, chosen.algorithm, group)
            return provider.bind(part, chosen.algorithm, group)

        with loader.together(self._group):
            for chosen, recipe in routes:
                if self._group.topology.on_gpu and isinstance(
                    self._providers[chosen.backend], BuiltIn
                ):
                    recipe.bind(partial(bind_part, chosen), self._group)
                else:  # only the steps around it have anything to load
                    recipe.bind(lambda part: _nothing, self._group)

    def set_up(self, name: str) -> bool:
        """Whether the provider works. If not, every rank now knows why, and routes around it."""

        def step() -> None:
            with self._group.all_or_nothing():
                self._providers[name].set_up(self._group)

        return self.passes(name, name, step)

    def passes(self, name: str, key: object, step: Callable[[], object]) -> bool:
        """Takes a collective step once. A provider that fails it is unavailable from then on."""
        if key not in self._ready and not self.unavailable[name]:
            refuse_during_capture(self._group.device, f"set {name} up")
            try:
                with (
                    _torch.without_callers_modes(),
                    self._group.bootstrap.whole(f"{name}'s set-up"),
                ):
                    step()
                self._ready.add(key)
            except UnsupportedError as error:
                self._group.require_healthy()
                self.unavailable[name], self._has_lost_one = str(error), True
                self._forget_routes()
                log.warning("%s cannot use %s: %s", self._group.name, name, error)
        return not self.unavailable[name]

    def contenders(self, call: Call) -> list[Option]:
        """The routes that a measurement could put first. None where an override decides."""
        if self._group.config.preference(call.op)[1][:1] not in ((), ("auto",)):
            return []
        largest, distinct = size_class(call), dict[object, Option]()
        options = [option for name in self.unavailable for option in self.options(largest, name)]
        for option in sorted(options, key=lambda option: option.rank):
            if option.us is None or self._why_left_out(replace(option, measured=True)):
                continue
            provider = self._providers[option.backend]
            if not isinstance(provider, BuiltIn) or provider.could_win(self._group):
                distinct.setdefault((option.backend, option.us), option)  # names may share a kernel
        return list({o.label: o for o in (*distinct.values(), self.choose(call))}.values())

    def _forget_routes(self) -> None:
        self._rankings.clear()
        self._binders.clear()

    def _calibrate(self) -> None:
        """Before the first automatic route or never, since routes that are in use must not move."""
        self._must_calibrate = False
        if not is_capturing(self._group.device):
            self._timings = tuning.Timings.of(calibration.Calibration(self, self._group).run())
            self._forget_routes()

    def _settle(self, call: Call, backend: BackendLike) -> tuple[Option, Recipe]:
        """The route, once its provider is set up. A third party that nobody named is tested."""
        while True:
            chosen, recipe = self._choose(call, backend)
            name = chosen.backend
            works = name in self._ready or self.set_up(name)
            if works and not (chosen.forced_by or isinstance(self._providers[name], BuiltIn)):
                key = chosen.label, call.op, call.dtype
                works = self.passes(name, key, partial(self._test, chosen, call))
            if works:
                return chosen, recipe
            self._require_one_listed(self._group.config.preference(call.op)[0])

    def _test(self, chosen: Option, call: Call) -> None:
        """On a small message, or if the provider takes none, on one of the call's size."""
        group, provider = self._group, self._providers[chosen.backend]
        for shape in ((group.size + 1, 256), (call.rows, call.columns)):
            case = call.operation.workload(*shape, call.dtype, group.size)
            problem = Problem(case, group.size, group.device, any_order=True)
            if not isinstance(choice.serve(provider, chosen.algorithm, problem.call, group), str):
                break
        run = partial(problem.run, group.rank, group, chosen.label)
        group.bootstrap.vote("the known-answer test", lambda: problem.check(group.rank, run()))

    def _choose(self, call: Call, backend: BackendLike) -> tuple[Option, Recipe]:
        """The first in its class's ranking that takes this very call."""
        if self._registered != len(registry.providers()):
            self._admit_latecomers()
        key = size_class(call), None if backend is None else self._named(backend)
        if (ranking := self._rankings.get(key)) is None:
            ranking = self._rankings[key] = self._rank(*key)
        refused = []
        for option in ranking:
            name, algorithm = option.backend, option.algorithm
            recipe = self.unavailable[name] or choice.serve(
                self._providers[name], algorithm, call, self._group
            )
            if not isinstance(recipe, str):
                return option, recipe
            refused.append(replace(option, refusal=recipe))
        who = f"{call.op} cannot run on" if backend else f"no provider can run this {call.op}:"
        raise UnsupportedError(f"{who} {choice.refusals(refused)}")

    def _rank(self, largest: Call, named: tuple[str, str | None] | None) -> list[Option]:
        def ranked(options: Iterable[Option], forced_by: str | None) -> list[Option]:
            in_order = sorted(options, key=lambda option: option.rank)
            return (
                [replace(option, forced_by=forced_by) for option in in_order]
                if forced_by
                else in_order
            )

        if named:
            return ranked(self.options(largest, *named), "the backend argument")
        variable, listed = self._group.config.preference(largest.op)
        entries = [registry.parse(entry) for entry in listed if entry != "auto"]
        ranking = [o for entry in entries for o in ranked(self.options(largest, *entry), variable)]
        is_closed = bool(listed) and "auto" not in listed
        names = (
            _FALLBACKS if is_closed else [n for n in self.unavailable if n in registry.providers()]
        )
        rest = [
            o for name in names for o in self.options(largest, name) if not self._why_left_out(o)
        ]
        return ranking + ranked(rest, variable if is_closed else None)

    def _why_left_out(self, option: Option) -> str | None:
        if self.unavailable[option.backend]:  # it is listed for the sake of its reason
            return None
        has_lost_one = self._has_lost_one
        return choice.why_left_out(
            self._providers[option.backend], option, self._group, has_lost_one
        )

    def _admit_latecomers(self) -> None:
        """Those registered since set-up that could win a route."""
        self._registered = len(known := registry.providers())
        for name, provider in known.items():
            is_tuned = any(label.startswith(f"{name}:") for _, label in self._timings.curves)
            if is_tuned or type(provider).estimate_us is not CommBackend.estimate_us:
                self._admit(name, provider)

    def _named(self, backend: str | CommBackend) -> tuple[str, str | None]:
        if isinstance(backend, str):
            name, algorithm = registry.parse(backend)
            self._admit(name, registry.providers()[name])
            return name, algorithm
        # An object of the caller's stands beside any registered provider of its name.
        names = [name for name, known in self._providers.items() if known is backend]
        name = names[0] if names else f"{backend.name} (object {len(self.unavailable)})"
        self._admit(name, backend)
        return name, None

    def _admit(self, name: str, provider: CommBackend) -> None:
        """Agrees on a provider that the group did not know at its set-up."""
        if name not in self.unavailable:
            self._providers[name] = provider
            reasons = self._group.bootstrap.exchange(f"admitting {name}", self._probe(name))
            self.unavailable[name] = self._summary(reasons)
            self._forget_routes()

    def _probe(self, name: str) -> str | None:
        provider = self._providers[name]
        if {name, provider.name} & set(self._group.config.disabled):
            return "COMMKIT_DISABLE lists it"
        try:
            return provider.why_unavailable(self._group)
        except Exception as error:
            return f"its probe raised {type(error).__name__}: {error}"

    def _summary(self, reasons: list[str | None]) -> str | None:
        return reasons[0] if len(set(reasons)) == 1 else by_rank(reasons, self._group.ranks)

    def _check_names(self) -> None:
        config = self._group.config
        for variable, entries in {**config.preferences, "COMMKIT_DISABLE": config.disabled}.items():
            for entry in entries:
                try:
                    if variable == "COMMKIT_DISABLE" and registry.parse(entry)[1]:
                        raise ValueError(f"it takes providers without an algorithm, not {entry!r}")
                    if entry != "auto":
                        registry.parse(entry)
                except ValueError as error:
                    raise ConfigError(f"{variable}: {error}") from None

    def _require_one_listed(self, variable: str) -> None:
        listed = self._group.config.preferences.get(variable, ())
        if not self._strict or not listed or "auto" in listed:
            return
        names = [registry.parse(entry)[0] for entry in listed]
        if all(self.unavailable[name] for name in names):
            reasons = "; ".join(f"{name}: {self.unavailable[name]}" for name in names)
            raise ConfigError(
                f"{variable} lists nothing that can run on {self._group.name}: {reasons}"
            )
