"""commkit's kernels on memory that the GPUs of one host map from each other."""

from commkit.backends.windowed import WindowedBackend, why_no_peer_memory
from commkit.group.group import Group
from commkit.kernels.launcher import why_no_kernels


class IpcBackend(WindowedBackend):
    name = "ipc"
    algorithms = ("one_shot", "two_shot", "staged", "direct")

    def why_unavailable(self, group: Group) -> str | None:
        return why_no_peer_memory(group) or why_no_kernels(group)
