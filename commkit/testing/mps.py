"""A private MPS daemon, under which kernels of several processes run at once on one GPU."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator

from commkit.core.config import log
from commkit.group.topology import under_mps

_CONTROL = "nvidia-cuda-mps-control"
# The shell stops the daemon when its input closes, so also when this process is killed.
_KEEPER = f"trap '' INT TERM; {_CONTROL} -d; echo $?; read _; echo quit -t 5 | {_CONTROL}"


class _Daemon:
    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="commkit-mps-")
        self.env = {"CUDA_MPS_PIPE_DIRECTORY": self._folder, "CUDA_MPS_LOG_DIRECTORY": self._folder}
        self._keeper = subprocess.Popen(
            ["sh", "-c", _KEEPER],
            env=os.environ | self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._keeper.stdout
        if self._keeper.stdout.readline().strip() != b"0":
            self.stop()
            raise RuntimeError(f"{_CONTROL} -d failed")

    def stop(self) -> None:
        assert self._keeper.stdin and self._keeper.stdout
        self._keeper.stdin.close()
        self._keeper.wait(60)
        self._keeper.stdout.close()
        shutil.rmtree(self._folder, ignore_errors=True)


_users: list[_Daemon] = []  # one daemon, once for each user


@contextlib.contextmanager
def private_mps() -> Iterator[dict[str, str]]:
    """The environment of a client. The last user to leave stops the daemon."""
    if under_mps() or not shutil.which(_CONTROL):
        if not under_mps():
            log.warning("%s is missing, so ranks that share a GPU take turns, slowly", _CONTROL)
        yield {}
        return
    _users.append(_users[0] if _users else _Daemon())
    try:
        yield _users[0].env
    finally:
        daemon = _users.pop()
        if not _users:
            daemon.stop()
