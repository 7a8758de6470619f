"""A control plane for one process that plays a rank of a large job."""

from dtf.rpc import control


class Echo(control.Control):
    """Every other rank is taken to say what this one says."""

    def __init__(self, rank, size):
        super().__init__(rank, size, {}, 60)

    def gather_and_broadcast_bytes(self, what, value, blob, decide):
        return decide([value] * self.size, [blob] * self.size)

    def reduce_and_broadcast(self, what, value, merge, decide):
        return decide(merge([value] * self.size))

    def _send(self, *_):
        pass
