"""A group's agreement on its providers, and the routes that follow from it."""

from functools import partial

import torch

from commkit.backends.base import CommBackend
from commkit.backends.composed import compose
from commkit.call import Call, Runner
from commkit.config import log
from commkit.errors import ConfigError, MismatchError, UnsupportedError
from commkit.group.bootstrap import by_rank
from commkit.group.group import Group, Resource, refuse_during_capture
from commkit.group.membership import forget
from commkit.selection import choice, registry, tuning
from commkit.selection.choice import Explanation, Option

BackendLike = str | CommBackend | None
_FALLBACKS = ("local", "nccl", "gloo")


def router_of(group: Group) -> "Router":
    try:
        return group.resource(Router, lambda: Router(group))
    except (ConfigError, MismatchError):
        forget(group)  # all ranks are here, and the next call reads the settings again
        raise


def check_backend(backend: BackendLike) -> BackendLike:
    """The argument in its usual form, with None for automatic selection. Nothing is sent."""
    if isinstance(backend, CommBackend):
        return None if backend.name == "auto" else backend
    if backend is not None and not isinstance(backend, str):
        raise TypeError(
            f"backend must be None, a provider's name or a CommBackend, not {backend!r}"
        )
    if backend is None or backend.strip().lower() == "auto":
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
        self._ready: set[str] = set()
        self._timings, error = tuning.Timings(), None
        try:
            self._check_names()
            self._timings = tuning.load(config.tuning_file, group.topology)
        except ConfigError as fault:
            error = str(fault)
        own = {name: self._probe(name) for name in self._providers}
        settings = {"COMMKIT_TUNING_FILE": self._timings.digest}
        posts = group.agree("choosing providers", settings, [own, torch.cuda.is_available()], error)

        absent = "it is not installed or registered"
        self._providers = {
            n: p for n, p in self._providers.items() if all(n in r for r, _ in posts)
        }
        self.unavailable = {
            name: self._summary([reasons.get(name, absent) for reasons, _ in posts]) for name in own
        }
        # Providers named for the GPU are no mistake where only these tensors are on the CPU.
        self._strict = group.topology.on_gpu or not any(has_gpu for _, has_gpu in posts)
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
        if not call.numel:
            return [Option(name, each, us=0.0) for each in algorithms]
        weigh = partial(choice.weigh, call=call, group=self._group, timings=self._timings)
        return [weigh(name, provider, each) for each in algorithms]

    def choose(self, call: Call, backend: BackendLike = None) -> tuple[Option, str | None]:
        """The route, and the setting that forced it if one did."""
        if backend is not None:
            options = self.options(call, *self._named(backend))
            if chosen := choice.best(options):
                return chosen, "the backend argument"
            raise UnsupportedError(f"{call.op} cannot run on {choice.refusals(options)}")

        variable, listed = self._group.config.preference(call.op)
        for entry in listed:
            if entry != "auto" and (
                chosen := choice.best(self.options(call, *registry.parse(entry)))
            ):
                return chosen, variable
        names = _FALLBACKS if listed and "auto" not in listed else tuple(self.unavailable)
        options = [option for name in names for option in self.options(call, name)]
        if chosen := choice.best([option for option in options if option.us is not None]):
            return chosen, variable if names is _FALLBACKS else None
        refused = [option for option in options if option.refusal]
        raise UnsupportedError(f"no provider can run this {call.op}: {choice.refusals(refused)}")

    def explain(self, call: Call, backend: BackendLike = None) -> Explanation:
        chosen, forced_by = self.choose(call, backend)
        options = [option for name in self.unavailable for option in self.options(call, name)]
        return choice.explanation(chosen, options, forced_by)

    def bind(self, call: Call, backend: BackendLike = None) -> Runner:
        while True:
            chosen, _ = self.choose(call, backend)
            if not call.numel:
                return lambda *tensors: None
            if self.set_up(chosen.backend):
                break
            self._require_one_listed(self._group.config.preference(call.op)[0])
        log.debug("%s: %s runs %s", self._group.name, chosen.label, call)
        provider = self._providers[chosen.backend]
        bind = partial(provider.bind, algorithm=chosen.algorithm, group=self._group)
        return compose(call, self._group, bind) if chosen.composed else bind(call)

    def set_up(self, name: str) -> bool:
        """Whether the provider works. If not, every rank now knows why, and routes around it."""
        if name not in self._ready and not self.unavailable[name]:
            refuse_during_capture(self._group.device, f"set {name} up")
            try:
                self._providers[name].set_up(self._group)
                self._ready.add(name)
            except UnsupportedError as error:
                self._group.require_healthy()
                self.unavailable[name] = str(error)
                log.warning("%s cannot use %s: %s", self._group.name, name, error)
        return name in self._ready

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
