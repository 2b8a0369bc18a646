"""Which providers a group can use. Its ranks agree on that, so most methods here are collective."""

from collections.abc import Callable, Sequence

from commkit.backends.base import CommBackend
from commkit.core import torch_private
from commkit.core.config import RULED_OUT, log
from commkit.errors import ConfigError, UnsupportedError
from commkit.group.bootstrap import by_rank
from commkit.group.group import Group, refuse_during_capture
from commkit.selection import registry
from commkit.selection.registry import Named
from commkit.selection.tuning import Timings

_ABSENT = "it is not installed or registered"
Probes = dict[str, str | None]  # why one rank cannot use each provider


class Availability:
    def __init__(self, group: Group, on_change: Callable[[], None]) -> None:
        self._group, self._on_change = group, on_change
        self.providers = dict(registry.providers())
        self.unavailable: dict[str, str | None] = {}  # each provider's reason, or None
        self._registered = len(self.providers)
        self._passed: set[object] = set()  # providers that are set up, and tests that they passed
        self._requires_listed = True

    def probe_all(self) -> Probes:
        return {name: self._probe(name) for name in self.providers}

    def agree(self, probes: Sequence[Probes], any_has_a_gpu: bool) -> None:
        """Takes in every rank's `probe_all`."""
        self.unavailable = {
            name: self._summary([own.get(name, _ABSENT) for own in probes])
            for name in self.providers
        }
        # Providers named for the GPU are no mistake where only these tensors are on the CPU.
        self._requires_listed = self._group.topology.on_gpu or not any_has_a_gpu
        for variable in self._group.config.preferences:
            self.require_one_listed(variable)

    def usable(self) -> list[str]:
        for name, provider in registry.providers().items():
            self.admit(name, provider)
        return [name for name, reason in self.unavailable.items() if not reason]

    @property
    def has_latecomers(self) -> bool:
        """Whether a provider has been registered that the group has not looked at."""
        return self._registered != len(registry.providers())

    def admit_latecomers(self, timings: Timings) -> None:
        """Admits those that could win a route."""
        known = registry.providers()
        self._registered = len(known)
        for name, provider in known.items():
            is_tuned = any(label.startswith(f"{name}:") for _, label in timings.curves)
            if is_tuned or type(provider).estimate_us is not CommBackend.estimate_us:
                self.admit(name, provider)

    def admit_named(self, backend: str | CommBackend) -> Named:
        if isinstance(backend, str):
            named = registry.parse(backend)
            self.admit(named.provider, registry.providers()[named.provider])
            return named
        # An object of the caller's stands beside any registered provider of its name.
        names = [name for name, known in self.providers.items() if known is backend]
        name = names[0] if names else f"{backend.name} (object {len(self.unavailable)})"
        self.admit(name, backend)
        return Named(name, None)

    def admit(self, name: str, provider: CommBackend) -> None:
        """Agrees on a provider that the group did not know at its set-up."""
        if name not in self.unavailable:
            self.providers[name] = provider
            reasons = self._group.bootstrap.exchange(f"admitting {name}", self._probe(name))
            self.unavailable[name] = self._summary(reasons)
            self._on_change()

    def set_up(self, name: str) -> bool:
        """Whether the provider works. If not, every rank now knows why, and routes around it."""

        def step() -> None:
            with self._group.all_or_nothing():
                self.providers[name].set_up(self._group)

        return self.passes(name, name, step)

    def passes(self, name: str, key: object, step: Callable[[], object]) -> bool:
        """Takes a collective step once. A provider that fails it is unavailable from then on."""
        group = self._group
        if key not in self._passed and not self.unavailable[name]:
            refuse_during_capture(group.device, f"set {name} up")
            try:
                with (
                    torch_private.without_callers_modes(),
                    group.bootstrap.whole(f"{name}'s set-up"),
                ):
                    step()
                self._passed.add(key)
            except UnsupportedError as error:
                group.require_healthy()
                self.unavailable[name] = str(error)
                group.has_lost_a_provider = True
                self._on_change()
                log.warning("%s cannot use %s: %s", group.name, name, error)
        return not self.unavailable[name]

    def require_one_listed(self, variable: str) -> None:
        listed = self._group.config.preferences.get(variable, ())
        if not self._requires_listed or not listed or "auto" in listed:
            return
        names = [registry.parse(entry).provider for entry in listed]
        if all(self.unavailable[name] for name in names):
            reasons = "; ".join(f"{name}: {self.unavailable[name]}" for name in names)
            raise ConfigError(
                f"{variable} lists nothing that can run on {self._group.name}: {reasons}"
            )

    def _probe(self, name: str) -> str | None:
        provider = self.providers[name]
        if {name, provider.name} & set(self._group.config.disabled):
            return (
                "the engine's flags rule it out"
                if name in RULED_OUT
                else "COMMKIT_DISABLE lists it"
            )
        try:
            return provider.why_unavailable(self._group)
        except Exception as error:
            return f"its probe raised {type(error).__name__}: {error}"

    def _summary(self, reasons: list[str | None]) -> str | None:
        return reasons[0] if len(set(reasons)) == 1 else by_rank(reasons, self._group.ranks)
