"""What an op is. All other code is a loop over OPS, or asks a call's `operation`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from commkit.backends.base import add_op_method
from commkit.call import OPS, Call, Layout, Place, Runner, Shape
from commkit.cases import Case, Problem, require_same_bits
from commkit.dispatch.eager import Bind
from commkit.errors import UnsupportedError
from commkit.fusions.params import FusionParams
from commkit.group.group import Group
from commkit.group.membership import Membership
from commkit.kernels.kernel import Kernel
from commkit.kernels.plans import Target

Function = Callable[..., Any]
Zeros = Callable[[int], Tensor]


class Described(NamedTuple):
    call: Call
    device: torch.device
    results: dict[str, Layout]


class Question(NamedTuple):
    """The arguments of `explain`."""

    shape: Shape
    dtype: torch.dtype
    dim: int | None = None
    reduce_op: str = "SUM"
    counts: Shape | None = None
    params: FusionParams | None = None


class Traffic(NamedTuple):
    """Of the algorithm that sends the fewest bytes."""

    trips: int
    sent: float  # the bytes that the busiest rank must move
    fans_out: bool = False  # it sends the same bytes to every peer


class Composition(NamedTuple):
    """A way to run a call as simpler ones."""

    parts: list[Call]
    build: Callable[..., Runner]  # from the group, and a runner for each part
    passes: int = 0  # local kernels over the whole message


class Op(ABC):
    """`args` are what its public function hands to `dispatch.run`: all but group and backend."""

    on_links: ClassVar[bool] = False  # it runs on a pair's own group, which no tuning covers
    adds: ClassVar[bool]  # so the order of the ranks shows in the result
    needs_rows: ClassVar[bool] = False  # or else a kernel may cut the data as it likes
    takes_uneven_rows: ClassVar[bool] = False
    provided: ClassVar[bool] = True  # a provider's method of this name is called

    def __init__(self, function: Function, name: str = "", family: str = "") -> None:
        """`family` is the op whose COMMKIT_<OP>_BACKEND it follows, if not its own."""
        self.function, self.name = function, name or function.__name__
        self.family = family or self.name
        parameters = inspect.signature(function).parameters
        self._backend_place = list(parameters).index("backend")
        self._backend_is_keyword = parameters["backend"].kind is inspect.Parameter.KEYWORD_ONLY
        OPS[self.name] = self
        add_op_method(self.name, self.using)

    def using(self, backend: object) -> Function:
        """The public function without its `backend` parameter."""
        place = self._backend_place

        def method(*args: object, **keywords: object) -> object:
            if len(args) < place or self._backend_is_keyword:
                return self.function(*args, backend=backend, **keywords)
            return self.function(*args[:place], backend, *args[place:], **keywords)

        return method

    # The way of a call. Each op has its own `args`, so these five are typed by their results.

    key: Callable[..., Hashable]  # (*args): all that a route takes for granted, and no tensor
    describe: Callable[..., Described]  # (place, *args): every check. It sends nothing.
    wrap: Callable[..., Function]  # (described, runner, rank, *args): from `args` to the result
    summary: Callable[..., str]  # (call, *args): what COMMKIT_CHECK compares beside the call
    trace: Function  # (traced, place, *args): the result, from traced(*args), which lists tensors

    def route(self, described: Described, bind: Bind, place: Place, *args: object) -> Function:
        """For all calls with the key of `args`.

        An op whose key leaves sizes out overrides this, and checks and binds each size as it comes.
        """
        run = bind(described.call, (x.shape for x in args if isinstance(x, Tensor)))
        return self.wrap(described, run, place.rank, *args)

    def results(self, run: Function, *args: object) -> list[Tensor]:
        """What a graph's node returns. It may not write to `args`."""
        return [run(*args)]

    def member(self, member: Membership, *args: object) -> Membership:
        """The group on which the call runs."""
        return member

    def in_group(self, call: Call, group: Group, *args: object) -> Call:
        """Adds what only the group knows."""
        return call

    # How providers run it.

    @abstractmethod
    def traffic(self, call: Call) -> Traffic: ...

    def protocols(self, call: Call) -> tuple[str, ...]:
        """The algorithms that have a kernel of their own. All other names share one."""
        return ()

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        """For a size class."""
        raise UnsupportedError(f"it has no kernel for {self.name}")

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        """The kernel's elements in a row, and in each shard."""
        width = call.columns * call.dtype.itemsize // kernel.dtype.itemsize
        row = call.columns if self.needs_rows else kernel.row_elements
        return row, [n * width for n in call.counts] if kernel.shards > 1 else [call.rows * width]

    @abstractmethod
    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        """What puts a runner's operands into the kernel's arguments: (arguments, *operands)."""

    def compositions(self, call: Call) -> list[Composition]:
        """For a provider that cannot run the call itself, in order of preference."""
        return []

    def fits(self, method: Function, call: Call) -> bool:
        """Whether a provider's method of this name takes the call."""
        return self.provided

    def through(self, method: Function, call: Call, group: Group) -> Runner:
        """A runner that calls a provider's method of this name, where that `fits`."""
        raise UnsupportedError(f"no provider's method can stand for {self.name}")

    # Examples, for explain, prepare, the conformance suite and the commands.

    @abstractmethod
    def explained(self, place: Place, question: Question) -> Call: ...

    @abstractmethod
    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        """As an engine would call it on a matrix of about this size."""

    def timed_case(self, tokens: int, hidden: int, ranks: int) -> Case:
        """For calibration. Rows that may be uneven are, since that is NCCL's slower way."""
        tokens = tokens // ranks * ranks + 1 if self.takes_uneven_rows else tokens
        return self.workload(tokens, hidden, torch.bfloat16, ranks)

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        """The largest calls that `prepare` covers, for a workload."""
        return [Problem(case, ranks, "meta").call]

    @abstractmethod
    def cases(self, ranks: int) -> list[Case]:
        """For the conformance suite."""

    @abstractmethod
    def draw(self, problem: Problem) -> None:
        """Gives the problem every rank's `inputs`, and `params` if it needs more."""

    @abstractmethod
    def arguments(self, problem: Problem, rank: int) -> tuple[object, ...]: ...

    @abstractmethod
    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        """Calls the public function, and returns its result."""

    @abstractmethod
    def expected(self, problem: Problem, rank: int) -> object:
        """By `commkit.reference`."""

    def verify(self, problem: Problem, rank: int, result: Any) -> None:
        self.check(problem.case, result, problem.expected(rank))

    def check(self, case: Case, result: Any, expected: Any) -> None:
        require_same_bits(f"{case}", result, expected)

    @abstractmethod
    def baseline(self, call: Call, zeros: Zeros, peers: ProcessGroup | None) -> Function:
        """torch.distributed's collective on as many bytes, without any fusion."""
