"""What a group has done, and for whom it has waited."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from commkit.group.membership import GroupLike, current_world, identify, live_groups


@dataclass(frozen=True)
class Stats:
    """One rank's figures since the group's set-up. Print it."""

    calls: dict[str, int]  # by the name of the function that the caller used
    bytes: dict[str, int]  # of those calls' first tensors
    replayed: int  # launches of commkit's kernels from CUDA graphs
    waited_s: tuple[float, ...]  # for each rank within the group

    def __str__(self) -> str:
        lines = [f"{'function':<24}{'calls':>12}{'bytes':>18}"]
        lines += [
            f"{name:<24}{count:>12,}{self.bytes[name]:>18,}"
            for name, count in sorted(self.calls.items())
        ]
        lines.append(f"{'replayed launches':<24}{self.replayed:>12,}")
        longest = max(self.waited_s)
        if not longest:
            return "\n".join([*lines, "waited for no rank"])
        waits = ", ".join(
            f"rank {rank} {seconds:.3f} s" for rank, seconds in enumerate(self.waited_s) if seconds
        )
        most = f"waited most for rank {self.waited_s.index(longest)} of the group"
        return "\n".join([*lines, f"{most} ({waits})"])


def stats(group: GroupLike = None) -> Stats:
    """Returns this rank's calls on `group` and its waits for each peer. None is the world.

    It neither communicates nor waits for any kernel, so another thread may call it during a stall.
    Waits under about 200 µs, and those inside NCCL, gloo or `triton_rsag`, are left out.
    """
    member = identify(group)
    groups = live_groups(current_world() if group is None else group)
    calls, nbytes, waited = Counter[str](), Counter[str](), defaultdict[int, float](float)
    for live in groups:
        for function, tally in list(live.tallies.items()):
            if tally.calls:
                calls[function] += tally.calls
                nbytes[function] += tally.bytes
        for rank, seconds in live.waits():
            waited[rank] += seconds
    replayed = sum(live.replayed() for live in groups)
    return Stats(dict(calls), dict(nbytes), replayed, tuple(waited[rank] for rank in member.ranks))
