"""Which host coordinates an elastic job that a driver has started. Pure: the driver passes in what it hears."""


class Succession:
    """Follows a job's hosts, and names a new coordinator when the old one has gone.

    Hosts go by the driver's numbers, which never change: first the `nodes` that start with ranks, then the spares.
    The coordinator is the job's machine 0. A spare succeeds it if there is one, so that the others keep their places.
    """

    def __init__(self, nodes: int, fewest: int, spares: int) -> None:
        self.coordinator = 0
        #: The hosts whose supervisors are not known to have ended.
        self.present = set(range(nodes + spares))
        self.standing_by = set(range(nodes, nodes + spares))
        self._fewest = fewest
        self._cut_off: set[int] = set()

    @property
    def has_enough_hosts(self) -> bool:
        return len(self.present) >= self._fewest

    def note_role(self, host: int, *, has_ranks: bool) -> None:
        """Take in that a host has been given ranks, or stands by."""
        if has_ranks:
            self.standing_by.discard(host)
        elif host in self.present:
            self.standing_by.add(host)

    def note_reach(self, host: int, coordinator: int, *, is_reachable: bool) -> None:
        """Take in whether `host` reaches `coordinator`, which is replaced once enough hosts for the job do not."""
        if coordinator != self.coordinator or host not in self.present:
            return
        if is_reachable:
            self._cut_off.discard(host)
        else:
            self._cut_off.add(host)
        if len(self._cut_off) >= self._fewest:
            self._appoint(self._cut_off)

    def remove(self, host: int) -> None:
        """Take in that a host's supervisor has ended."""
        for hosts in (self.present, self.standing_by, self._cut_off):
            hosts.discard(host)
        if host == self.coordinator and self.has_enough_hosts:
            self._appoint(self.present)

    def _appoint(self, hosts: set[int]) -> None:
        self.coordinator = min(hosts & self.standing_by or hosts)
        self.standing_by.discard(self.coordinator)
        self._cut_off = set()
