"""A group times the routes that could win, and keeps the table in the cache folder.

Every decision here follows from values that all ranks have exchanged, so they measure in step.
"""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from commkit.core import torch_private
from commkit.core.call import Call, Runner
from commkit.core.catalog import CATALOG
from commkit.core.config import log
from commkit.errors import ConfigError, UnsupportedError
from commkit.group.group import Group
from commkit.kernels import loader
from commkit.selection import registry, tuning
from commkit.selection.availability import Availability
from commkit.selection.choice import Option
from commkit.selection.measuring import Rounds, fair_times, is_busy
from commkit.selection.ranking import Ranking
from commkit.selection.tuning import Timings
from commkit.version import __version__

# What takes most of an engine's time. The other ops follow the model.
_OPS = "all_reduce", "fused_all_reduce", "token_all_gather", "token_reduce_scatter"
_HIDDEN = 7168
_TOKENS = 1, 512, 64, 8, 2048  # both ends first, in case time runs out
_MOST_BYTES = {True: 256 << 20, False: 64 << 20}  # of all ranks' inputs, on a GPU and on the CPU
_SECONDS = 15.0  # a whole table takes about five, and is then kept
_LOOKS, _ROUNDS, _ROUND_US, _MOST_CALLS = 2, 5, 3000, 16
_HOPELESS = 4  # a costly route that is so many times slower than the best gets only the first looks
_LEAST_HOLD_US, _MOST_HOLD_US, _CYCLES_PER_US = 100, 1000, 2000  # for which the GPU waits, a call

Run = Callable[[], object]


def is_wanted(group: Group) -> bool:
    mode = group.config.calibrate
    has_real_links = group.topology.ranks_per_gpu == 1
    wanted = mode == "on" or (mode == "auto" and has_real_links)
    return wanted and group.size > 1 and not group.config.check


def cache_path(group: Group) -> Path:
    """Named for all that could change the result."""
    gpus = sorted((member.uuid, member.sms) for member in group.topology.members)
    software = __version__, torch.__version__, sorted(registry.labels())
    settings = group.config.shared() | {"COMMKIT_CALIBRATE": None, "COMMKIT_WIRE": None}
    facts = (
        str(group.topology),
        gpus,
        group.topology.p2p_off_by + group.topology.multicast_off_by,
        software,
        settings,
    )
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    return group.config.cache_dir / f"calibration-{key}.json"


def cached_rows(group: Group) -> tuning.Rows | None:
    try:
        return tuning.read_tables(cache_path(group)).get(str(group.topology))
    except ConfigError:  # absent or damaged, and so measured again
        return None


def timed_case(op: str, tokens: int, ranks: int) -> Case:
    """Rows that may be uneven are, since that is NCCL's slower way."""
    if CATALOG[op].takes_uneven_rows:
        tokens = tokens // ranks * ranks + 1
    return EXAMPLES[op].workload(tokens, _HIDDEN, torch.bfloat16, ranks)


def candidates(group: Group, ranking: Ranking) -> list[tuple[Case, Call, list[Option]]]:
    """What to time. The model rules no route out, as it may be wrong about any."""
    cases = [timed_case(op, tokens, group.size) for tokens in _TOKENS for op in _OPS]
    most = _MOST_BYTES[group.topology.on_gpu] // group.size
    calls = [(case, Problem(case, group.size, "meta").call) for case in cases]
    return [(case, call, ranking.contenders(call)) for case, call in calls if call.nbytes <= most]


class Calibration:
    def __init__(
        self,
        group: Group,
        availability: Availability,
        ranking: Ranking,
        bind: Callable[[Call, str], Runner],
    ) -> None:
        self._group = group
        self._availability = availability
        self._ranking = ranking
        self._bind = bind
        self._rows: tuning.Rows = []
        self._seconds = 0.0
        self._is_finished = self._is_worth_keeping = True
        self._hold_us: dict[Run, float] = {}  # of this rank alone

    def measure_all(self) -> Timings:
        """Collective. The calls are commkit's own, so they do not put the group in use."""
        group, was_in_use = self._group, self._group.in_use
        group.in_use = True
        try:
            with torch_private.without_callers_modes(), group.bootstrap.whole("calibration"):
                self._measure_plan()
        finally:
            group.in_use = was_in_use
        log.info("%s timed %d routes in %.1f s", group.name, len(self._rows), self._seconds)
        if self._rows and self._is_finished and self._is_worth_keeping:
            try:
                tuning.write_tables(cache_path(group), {str(group.topology): self._rows})
            except OSError as error:
                log.info("the next start will calibrate again: %s", error)
        return Timings.of(self._rows, self._is_finished)

    def _measure_plan(self) -> None:
        plan = self._plan()
        was_busy = is_busy(self._group)
        for case, contenders in () if was_busy else plan:
            if self._seconds < _SECONDS:
                self._measure(case, contenders)
            else:
                self._is_finished = False
        if was_busy or is_busy(self._group):
            log.warning(
                "%s follows the model, since its host is too busy to measure", self._group.name
            )
            self._rows.clear()

    def _plan(self) -> list[tuple[Case, list[Option]]]:
        """What to time, with its providers set up and its kernels compiled side by side."""
        group, known = self._group, self._availability
        plan = [
            (case, call, [option for option in found if known.set_up(option.backend)])
            for case, call, found in candidates(group, self._ranking)
        ]
        with loader.together(group):
            for _, call, found in plan:
                for option in found:
                    if not known.unavailable[option.backend]:
                        self._bind(call, option.label)
        return [(case, found) for case, _, found in plan if found]

    def _measure(self, case: Case, contenders: list[Option]) -> None:
        group, start = self._group, time.monotonic()
        try:
            problem = group.bootstrap.vote("calibration", partial(self._problem, case))
        except UnsupportedError as error:
            log.warning("%s leaves %s of %s out: %s", group.name, case.op, case.shape, error)
            self._is_finished = False
            return
        runs: dict[str, Run] = {
            option.label: partial(problem.run, group.rank, group, option.label)
            for option in contenders
            if self._is_right(problem, option)
        }
        rounds = self._rounds(runs, dict.fromkeys(runs, 1), _LOOKS)
        limit = max(
            _HOPELESS * min((each.best for each in rounds.values()), default=0.0), _ROUND_US
        )
        modelled = self._ranking.modelled(problem.call).label
        calls = {
            label: max(1, min(_MOST_CALLS, int(_ROUND_US / max(each.best, 1))))
            for label, each in rounds.items()
            if each.best < limit or label == modelled
        }
        rounds |= self._rounds(runs, calls, _ROUNDS)
        times = fair_times(rounds, modelled)
        row = {"op": case.op, "bytes": problem.call.nbytes}
        self._rows += [row | {"backend": label, "us": round(us, 3)} for label, us in times.items()]
        self._seconds += self._slowest([time.monotonic() - start])[0]
        self._hold_us.clear()  # its keys keep the problem's tensors

    def _rounds(self, runs: dict[str, Run], calls: dict[str, int], count: int) -> dict[str, Rounds]:
        own = [self._time(runs[label], n) for _ in range(count) for label, n in calls.items()]
        samples = self._slowest(own)
        by_label = {label: samples[place :: len(calls)] for place, label in enumerate(calls)}
        return {label: Rounds(min(us), max(us)) for label, us in by_label.items()}

    def _problem(self, case: Case) -> Problem:
        group = self._group
        problem = Problem(case, group.size, group.device, any_order=True)
        problem.expected(group.rank)  # it needs more memory than any run, and here all can back out
        return problem

    def _is_right(self, problem: Problem, option: Option) -> bool:
        group = self._group
        if self._availability.unavailable[option.backend]:
            return False
        result = problem.run(group.rank, group, option.label)
        group.wait_for_device()
        group.require_healthy()
        check = partial(problem.check, group.rank, result)
        vote = partial(group.bootstrap.vote, "the check of its result", check)
        is_right = self._availability.passes(option.backend, (option.label, problem.call), vote)
        self._is_worth_keeping &= is_right  # so that the next start finds the fault again
        return is_right

    def _slowest(self, values: list[float]) -> list[float]:
        self._group.require_healthy()
        by_rank = self._group.bootstrap.exchange("calibration's times", values)
        return [max(each) for each in zip(*by_rank, strict=True)]

    def _time(self, run: Run, calls: int) -> float:
        """Microseconds a call, after one that brings the ranks into step."""
        if not self._group.topology.on_gpu:
            run()
            began = time.perf_counter()
            for _ in range(calls):
                run()
            return (time.perf_counter() - began) * 1e6 / calls
        # The host queues all calls while the GPU is held, so its own time does not count. A graph
        # would do that too, but a capture could break what the caller's other threads are doing.
        with torch.cuda.device(self._group.device):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            hold_us, began = self._hold_us.get(run, _LEAST_HOLD_US), time.perf_counter()
            torch_private.hold_stream(int((calls + 1) * hold_us * _CYCLES_PER_US))
            run()
            start.record()
            for _ in range(calls):
                run()
            end.record()
            host_us = (time.perf_counter() - began) * 1e6 / (calls + 1)
            end.synchronize()
        self._hold_us[run] = min(max(2 * host_us, _LEAST_HOLD_US), _MOST_HOLD_US)
        return start.elapsed_time(end) * 1e3 / calls
