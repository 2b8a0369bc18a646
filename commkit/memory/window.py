"""Memory that a group shares. Providers differ in how they get it; kernels see only this."""

from commkit.group.resource import Resource


class Window(Resource):
    nbytes: int
    addresses: list[int]  # of each rank's copy, fixed until it is closed
    multicast: int = 0  # an address of all copies at once, where there is one

    @property
    def is_mapped(self) -> bool:
        return True

    def device_bytes(self) -> int:
        return self.nbytes if self.is_mapped else 0
