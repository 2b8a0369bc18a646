"""Tells torch.distributed of the backend "commkit".

torch calls this at the end of its own import, so it lies outside the package and imports that only
when a group is made.
"""

from datetime import timedelta


def register() -> None:
    import torch.distributed as dist

    def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
        from commkit.integrations.torch_backend.process_group import CommkitProcessGroup

        return CommkitProcessGroup(store, rank, size, timeout)

    if dist.is_available() and "commkit" not in dist.Backend.backend_list:
        dist.Backend.register_backend("commkit", create, devices=["cpu", "cuda"])
