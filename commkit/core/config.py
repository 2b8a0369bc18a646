"""The COMMKIT_* environment variables, read as people type them."""

import difflib
import logging
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from commkit.core.catalog import CATALOG, family_of
from commkit.errors import ConfigError

log = logging.getLogger("commkit")

MIN_WORKSPACE_MB, MAX_WORKSPACE_MB = 8, 2048
MIN_TIMEOUT, DEFAULT_TIMEOUT, MAX_TIMEOUT = 0.001, 600.0, 1_000_000

WIRES = "full", "int8"

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
_warned_names: set[str] = set()
DEFAULTS: dict[str, str] = {}  # an engine's, for variables that the user has left unset
RULED_OUT: set[str] = set()  # providers that an engine's own flags forbid


@dataclass(frozen=True)
class Config:
    preferences: dict[str, tuple[str, ...]]  # by variable; `auto` is the empty tuple
    disabled: tuple[str, ...]
    deterministic: bool
    timeout: float
    on_failure: str  # raise, abort, or empty to raise and see that the program hears of it
    warn_after: float
    workspace_mb: int
    max_sms: int | None
    pdl: bool
    signals_early: bool
    check: bool
    cache_dir: Path
    tuning_file: Path | None
    host_id: str  # empty unless the user has named the host
    calibrate: str  # auto, on or off
    wire: str  # full or int8

    def preference(self, op: str) -> tuple[str, tuple[str, ...]]:
        """The variable that governs `op`, and the providers that it lists."""
        own = f"COMMKIT_{family_of(op).upper()}_BACKEND"
        variable = own if own in self.preferences else "COMMKIT_BACKEND"
        return variable, self.preferences.get(variable, ())

    def shared(self) -> dict[str, object]:
        """The settings that must be equal on all ranks of a group."""
        return {
            **{name: ",".join(listed) or None for name, listed in self.preferences.items()},
            "COMMKIT_DISABLE": ",".join(sorted(set(self.disabled))),
            "COMMKIT_DETERMINISTIC": self.deterministic,
            "COMMKIT_WORKSPACE_MB": self.workspace_mb,
            "COMMKIT_MAX_SMS": self.max_sms,
            "COMMKIT_CHECK": self.check,
            "COMMKIT_CALIBRATE": self.calibrate,
            "COMMKIT_WIRE": self.wire,
        }


def did_you_mean(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


class _Environment:
    """Remembers which names were asked for, so that any other is known to be a slip."""

    def __init__(self) -> None:
        self.known = ["COMMKIT_VLLM", "COMMKIT_SGLANG"]  # the plug-ins read their own

    def text(self, name: str) -> str:
        self.known.append(name)
        return os.environ.get(name, "").strip() or DEFAULTS.get(name, "")

    def names(self, name: str) -> tuple[str, ...]:
        parts = ("".join(part.split()) for part in self.text(name).lower().split(","))
        return tuple(filter(None, parts))

    def choice(self, name: str, valid: tuple[str, ...], default: str) -> str:
        value = self.text(name).lower() or default
        if value != default and value not in valid:
            raise self._bad(name, f"one of {', '.join(valid)}")
        return value

    def flag(self, name: str) -> bool:
        return self.choice(name, _TRUE + _FALSE, "0") in _TRUE

    def number(self, name: str, low: float, high: float, *, whole: bool) -> float | None:
        if not (text := self.text(name)):
            return None
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high or (whole and not value.is_integer()):
            kind = "whole number" if whole else "number"
            raise self._bad(name, f"a {kind} from {low} to {high}")
        return value

    def path(self, name: str) -> Path | None:
        text = self.text(name)
        try:
            return Path(text).expanduser() if text else None
        except RuntimeError:
            raise self._bad(name, "a path whose ~ names a user of this host") from None

    def warn_of_unknown_names(self) -> None:
        for name in os.environ.keys() - set(self.known) - _warned_names:
            if name.upper().startswith("COMMKIT_"):
                _warned_names.add(name)
                log.warning("commkit ignores %s.%s", name, did_you_mean(name.upper(), self.known))

    def _bad(self, name: str, expected: str) -> ConfigError:
        return ConfigError(f"{name}={os.environ[name]!r} is not valid: expected {expected}")


def _set_log_level(level: str) -> None:
    log.setLevel(level.upper())
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[commkit %(levelname)s] %(message)s"))
        log.addHandler(handler)


def read_flag(name: str) -> bool:
    return _Environment().flag(name)


def _timeout(env: _Environment, otherwise: float) -> float:
    given = env.number("COMMKIT_TIMEOUT", MIN_TIMEOUT, MAX_TIMEOUT, whole=False)
    return given or min(max(otherwise, MIN_TIMEOUT), MAX_TIMEOUT)


def _warn_after(env: _Environment) -> float:
    given = env.number("COMMKIT_WARN_AFTER", 0, MAX_TIMEOUT, whole=False)
    return 20.0 if given is None else given


def read_warn_after() -> float:
    return _warn_after(_Environment())


def read_timeout(otherwise: float) -> float:
    return _timeout(_Environment(), otherwise)


def read_config(timeout: float = DEFAULT_TIMEOUT) -> Config:
    """`timeout` counts unless COMMKIT_TIMEOUT is set."""
    env = _Environment()
    if level := env.choice("COMMKIT_LOG", _LOG_LEVELS, ""):
        _set_log_level(level)
    families = dict.fromkeys(family_of(op).upper() for op in CATALOG)
    variables = ["COMMKIT_BACKEND", *(f"COMMKIT_{op}_BACKEND" for op in families)]
    listed = {name: names for name in variables if (names := env.names(name))}
    workspace = env.number("COMMKIT_WORKSPACE_MB", MIN_WORKSPACE_MB, MAX_WORKSPACE_MB, whole=True)
    max_sms = env.number("COMMKIT_MAX_SMS", 1, 4096, whole=True)
    pdl = env.choice("COMMKIT_PDL", (*_TRUE, *_FALSE, "early"), "on")
    calibrate = env.choice("COMMKIT_CALIBRATE", ("auto", *_TRUE, *_FALSE), "auto")
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    config = Config(
        preferences={name: () if names == ("auto",) else names for name, names in listed.items()},
        disabled=(*env.names("COMMKIT_DISABLE"), *sorted(RULED_OUT)),
        deterministic=env.flag("COMMKIT_DETERMINISTIC"),
        timeout=_timeout(env, timeout),
        on_failure=env.choice("COMMKIT_ON_TIMEOUT", ("raise", "abort"), ""),
        warn_after=_warn_after(env),
        workspace_mb=int(workspace or 120),
        max_sms=int(max_sms) if max_sms else None,
        pdl=pdl not in _FALSE,
        signals_early=pdl == "early",
        check=env.flag("COMMKIT_CHECK"),
        cache_dir=env.path("COMMKIT_CACHE_DIR") or user_cache / "commkit",
        tuning_file=env.path("COMMKIT_TUNING_FILE"),
        host_id=env.text("COMMKIT_HOST_ID"),
        calibrate="on" if calibrate in _TRUE else "off" if calibrate in _FALSE else "auto",
        wire=env.choice("COMMKIT_WIRE", WIRES, "full"),
    )
    if config.deterministic and config.wire != "full":
        raise ConfigError(
            "COMMKIT_WIRE=int8 applies to some sizes only, so a result would depend on its batch, "
            'which COMMKIT_DETERMINISTIC=1 forbids. Pass wire="int8" to the calls instead.'
        )
    env.warn_of_unknown_names()
    return config
