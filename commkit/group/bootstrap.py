"""How a group's members exchange small values: JSON over the c10d store, with a deadline."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from commkit.errors import CommTimeoutError, MismatchError, UnsupportedError

T = TypeVar("T")


def by_rank(values: Sequence[object], ranks: Sequence[int]) -> str:
    """Each distinct value once, with the ranks that hold it."""
    holders: dict[str, list[str]] = {}
    for rank, value in zip(ranks, values, strict=True):
        if value is not None:
            holders.setdefault(str(value), []).append(str(rank))
    return "; ".join(
        f"rank{'s' * (len(who) > 1)} {', '.join(who)}: {value}" for value, who in holders.items()
    )


class Bootstrap:
    """Rounds that all members take in the same order."""

    def __init__(
        self,
        store: dist.Store,
        name: str,
        rank: int,
        ranks: Sequence[int],
        timeout: float,
        fail: Callable[[CommTimeoutError], Exception],
    ) -> None:
        self._name, self._rank, self._ranks = name, rank, ranks
        self.timeout, self._fail = timeout, fail
        self._round = 0
        # Each member counts its own set-ups, so keys from before a shutdown are never read.
        generation = store.add(f"commkit/{name}/generation/{rank}", 1)
        self.store = dist.PrefixStore(f"commkit/{name}/{generation}", store)

    def post(self, topic: str, value: object) -> None:
        self._round += 1
        self.store.set(f"{self._round}/{self._rank}", json.dumps([topic, value]))

    def exchange(
        self, topic: str, value: object = None, patience: float | None = None
    ) -> list[Any]:
        """Every member's value, by rank. `patience` shortens the deadline."""
        try:
            self.post(topic, value)
            keys = [f"{self._round}/{rank}" for rank in range(len(self._ranks))]
            self._wait(topic, keys, min(self.timeout, patience or self.timeout))
            posts = [json.loads(post) for post in self.store.multi_get(keys)]
            if self._round > 1:  # whoever has posted this round has read the last
                self.store.delete_key(f"{self._round - 1}/{self._rank}")
        except (dist.DistStoreError, dist.DistNetworkError) as error:
            message = f"{self._name}: lost the store during {topic}; its host may be dead: {error}"
            raise self._fail(CommTimeoutError(message)) from error
        topics = [post[0] for post in posts]
        if len(set(topics)) > 1:
            raise MismatchError(f"ranks are at different points: {by_rank(topics, self._ranks)}")
        return [post[1] for post in posts]

    def vote(self, topic: str, step: Callable[[], T]) -> T:
        """Runs a local step. If it fails on any rank, all raise UnsupportedError with the cause."""
        result: Any = None
        problem = None
        try:
            result = step()
        except Exception as error:
            problem = str(error) or type(error).__name__
        problems = self.exchange(topic, problem)
        if any(problems):
            raise UnsupportedError(f"{topic} failed on {by_rank(problems, self._ranks)}")
        return result  # type: ignore[no-any-return]

    def _wait(self, topic: str, keys: list[str], timeout: float) -> None:
        # Polling keeps the store's connection free for other threads, and hears Ctrl-C.
        start = time.monotonic()
        while not self.store.check(keys):
            waited = time.monotonic() - start
            if waited > timeout:
                pairs = zip(self._ranks, keys, strict=True)
                if missing := [rank for rank, key in pairs if not self.store.check([key])]:
                    message = (
                        f"{self._name}: ranks {missing} did not arrive at {topic} within "
                        f"{timeout:g} s (COMMKIT_TIMEOUT)"
                    )
                    raise self._fail(CommTimeoutError(message, missing))
            time.sleep(min(0.02, 1e-4 + waited / 8))
