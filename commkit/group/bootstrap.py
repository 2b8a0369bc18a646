"""How a group's members exchange small values: JSON over the c10d store, with a deadline."""

import contextlib
import hashlib
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch.distributed as dist

from commkit.core.call import Origin
from commkit.errors import CommError, CommTimeoutError, MismatchError, UnsupportedError
from commkit.group.stalls import Stalls, setting_up_for

T = TypeVar("T")
Json = Any  # what json.loads returns
_STORE_ERRORS = (dist.DistStoreError, dist.DistNetworkError)
_GRACE_SECONDS = 2.0  # past the deadline, for the store to say who is missing
_ABSENT, _WITHDRAWN = "?", "withdrawn"


class Restarted(CommError):
    """A member has left this attempt at setting the group up."""


class Interrupted(CommError):
    """The program has itself ended a step of the set-up, as with Ctrl-C."""


def by_rank(values: Sequence[object], ranks: Sequence[int]) -> str:
    """Each distinct value once, with the ranks that hold it."""
    holders: dict[str, list[str]] = {}
    for rank, value in zip(ranks, values, strict=True):
        if value is not None:
            holders.setdefault(str(value), []).append(str(rank))
    return "; ".join(
        f"{'ranks' if len(who) > 1 else 'rank'} {', '.join(who)}: {value}"
        for value, who in holders.items()
    )


def on_a_thread(topic: str, work: Callable[[], T]) -> Future[T]:
    """For work that may never end. Unlike an executor's, this thread does not hold up an exit."""
    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=f"commkit {topic}", daemon=True).start()
    return outcome


class Bootstrap:
    """Rounds that all members take in the same order.

    Each attempt posts a new nonce, and rounds lie under a hash of all members' nonces. So nothing
    that an earlier attempt left is ever read, however it ended. A round's last reader deletes it.
    """

    def __init__(
        self,
        store: dist.Store,
        name: str,
        rank: int,
        ranks: Sequence[int],
        timeout: float,
        fail: Callable[[CommError], Exception],
        stalls: Stalls | None = None,
    ) -> None:
        self._stalls = stalls or Stalls(name, warn_after=0)
        self._name, self._rank, self._ranks = name, rank, ranks
        self.timeout, self._fail = timeout, fail
        self.round = 0
        self.store = self._hellos = dist.PrefixStore(f"commkit/{name}", store)
        self._nonces: list[str] = []
        self._broken: CommError | None = None

    def exchange(
        self, topic: str, value: object = None, patience: float | None = None
    ) -> list[Json]:
        """Every member's value, by rank. `patience` shortens the deadline."""
        post, timeout = json.dumps([topic, value]), min(self.timeout, patience or self.timeout)
        self.round += 1
        origin = setting_up_for.get()
        posts = self.bounded(topic, lambda: self._trade(topic, origin, post, timeout), timeout)
        topics = [post[0] for post in posts]
        if len(set(topics)) > 1:
            raise MismatchError(f"ranks are at different points: {by_rank(topics, self._ranks)}")
        return [post[1] for post in posts]

    def vote(self, topic: str, step: Callable[[], T]) -> T:
        """Runs a local step. If it fails on any rank, all raise UnsupportedError with the cause."""
        results, problem = [], None
        try:
            with self.whole(topic):
                results.append(step())
        except Exception as error:
            problem = str(error) or type(error).__name__
        if any(problems := self.exchange(topic, problem)):
            raise UnsupportedError(f"{topic} failed on {by_rank(problems, self._ranks)}")
        return results[0]

    @contextlib.contextmanager
    def whole(self, topic: str) -> Iterator[None]:
        """A rank that is interrupted in here no longer knows which round the others are in."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception):
                self._break(Interrupted(f"{self._name}: {topic} was interrupted; call shutdown()"))
            raise

    def bounded(
        self,
        topic: str,
        work: Callable[[], T],
        timeout: float,
        if_stuck: str = "the store's host may be frozen",
    ) -> T:
        """Works on a thread, since a call to a frozen store has no deadline and no Ctrl-C."""
        if self._broken:
            raise self._broken.with_traceback(None)
        outcome = on_a_thread(topic, work)
        try:
            with self.whole(topic):
                wait([outcome], timeout + _GRACE_SECONDS)
        except BaseException:
            with contextlib.suppress(Exception):  # it sees `_broken`, withdraws its post and ends
                outcome.exception(_GRACE_SECONDS)
            raise
        try:
            if outcome.done():
                return outcome.result()
            cause = f"{topic} got no answer within {timeout:g} s; {if_stuck}"
        except _STORE_ERRORS as error:
            cause = f"lost the store during {topic}; its host may be dead: {error}"
        except CommError as error:
            raise self._break(error) from None
        raise self._break(CommTimeoutError(f"{self._name}: {cause}"))

    def cancel(self, error: CommError) -> None:
        """Ends the round that another thread may be waiting in, and all later ones."""
        self._broken = self._broken or error

    def _break(self, error: CommError) -> Exception:
        self._broken = self._broken or error
        self._fail(self._broken)
        return self._broken

    def _trade(self, topic: str, origin: Origin | None, post: str, timeout: float) -> list[Json]:
        members, number, start = range(len(self._ranks)), self.round, time.monotonic()
        keys, hellos = [f"{number}/{rank}" for rank in members], list(map(str, members))

        def arrive(store: dist.Store, keys: list[str]) -> bool:
            """False if a missing member has begun another attempt.

            Polling keeps the store's connection free for other threads.
            """
            looked = 0.0
            while not store.check(keys):
                waited = time.monotonic() - start
                if self._broken:
                    raise self._broken
                if waited > min(timeout, looked + 0.1):
                    looked, newer = waited, self._newer() if store is not self._hellos else []
                    missing = [rank for rank in members if not store.check([keys[rank]])]
                    if set(newer) & set(missing):
                        return False
                    ranks = [self._ranks[rank] for rank in missing]
                    if missing and waited > timeout:
                        step = f"{topic} for {origin}" if origin else topic
                        late = f"did not arrive at {step} within {timeout:g} s (COMMKIT_TIMEOUT)"
                        raise CommTimeoutError(f"{self._name}: ranks {ranks} {late}", ranks)
                    if missing:
                        self._stalls.notice(start, waited, origin or topic, ranks)
                time.sleep(min(0.02, 1e-4 + waited / 8))
            return True

        if number == 1:
            self._hellos.set(hellos[self._rank], secrets.token_hex(8))
        while True:
            if number == 1:
                arrive(self._hellos, hellos)
                self._nonces = self._read_nonces()
                attempt = hashlib.sha256(" ".join(self._nonces).encode()).hexdigest()[:16]
                self.store = dist.PrefixStore(attempt, self._hellos)
            self.store.set(keys[self._rank], post)
            try:
                posts = self.store.multi_get(keys) if arrive(self.store, keys) else None
            except CommError:
                if number > 1:  # a late member must not go on without us
                    self.store.set(keys[self._rank], _WITHDRAWN)
                raise
            if posts and _WITHDRAWN.encode() not in posts:
                break
            if number > 1:
                raise Restarted(f"{self._name}: a rank gave up at {topic}; call shutdown()")
            self.store.delete_key(keys[self._rank])
        with contextlib.suppress(*_STORE_ERRORS):  # the store's host may have left already
            if number == 1:
                self._hellos.delete_key(hellos[self._rank])
            if self.store.add(f"{number}/read", 1) == len(keys):
                for key in (*keys, f"{number}/read"):
                    self.store.delete_key(key)
        return [json.loads(post) for post in posts]

    def _read_nonces(self) -> list[str]:
        """Unlike `get`, this does not wait for a key that has just been deleted."""
        keys = map(str, range(len(self._ranks)))
        return [self._hellos.compare_set(key, _ABSENT, _ABSENT).decode() for key in keys]

    def _newer(self) -> list[int]:
        pairs = enumerate(zip(self._read_nonces(), self._nonces, strict=True))
        return [rank for rank, (now, then) in pairs if now not in (then, _ABSENT)]
