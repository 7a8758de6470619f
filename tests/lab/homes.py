"""Machines at home: each behind a router of its own, which translates addresses and lets no connection in."""

import subprocess
from contextlib import ExitStack, contextmanager

from tests.lab.commands import wait_until
from tests.lab.hosts import Host, hosts, require

_ROUTER = """
sysctl -qw net.ipv4.ip_forward=1
ip address add 192.168.1.1/24 dev lan0
ip link set lan0 up
nft 'add table ip home
add chain ip home out { type nat hook postrouting priority 100; }
add rule ip home out ip saddr 192.168.1.0/24 masquerade random
add chain ip home through { type filter hook forward priority 0; policy drop; }
add rule ip home through iifname lan0 accept
add rule ip home through ct state established,related accept'
"""
# This takes no netem, which not every kernel has. It runs ahead of other work, as a wire would.
_DELAY = """
ip tuntap add "$1-a" mode tap; ip tuntap add "$1-b" mode tap
ip link add "$1-br" type bridge
ip link set "$1" master "$1-br"; ip link set "$1-a" master "$1-br"; ip link set "$1-b" master switch
for link in "$1-a" "$1-b" "$1-br"; do ip link set "$link" txqueuelen 10000 up; done
nice -n -15 vde_switch --daemon --hub --tap "$1-a" --sock "/run/$1" </dev/null >/dev/null 2>&1
nice -n -15 setsid -f sh -c "sleep infinity | wirefilter -v /run/$1:tap://$1-b -d $2" </dev/null >/dev/null 2>&1
"""
# The delay cuts traffic into single packets. A network card joins those that come close together, and so does this.
_COALESCE = "ethtool -K wire0 gro on; echo 1000000 > /sys/class/net/wire0/gro_flush_timeout"


@contextmanager
def homes(*names, up_mbit=None, down_mbit=None, delay_ms=0):
    """A hub, and for each name a machine with its `router`. `delay_ms` is added each way on a router's link."""
    require("nft", *["vde_switch", "wirefilter", "ethtool"] * bool(delay_ms))
    with ExitStack() as stack:
        hub, *routers = stack.enter_context(hosts("hub", *(f"{name}-r" for name in names)))
        machines = []
        for name, router in zip(names, routers, strict=True):
            machines.append(machine := Host(name, "192.168.1.2", hub.folder, stack))
            machine.router = router
            ends = f"wire0 netns {machine.pid} type veth peer name lan0 netns {router.pid}"
            subprocess.run(["ip", "link", "add", *ends.split()], check=True)
            router.sh(_ROUTER)
            machine.sh(
                "ip address add 192.168.1.2/24 dev wire0; ip link set wire0 up; ip route add default via 192.168.1.1"
            )
            if up_mbit:
                router.shape(up_mbit)
            if down_mbit:
                hub.switch.shape(down_mbit, router.name)
            if delay_ms:
                hub.switch.sh(_DELAY, router.name, delay_ms)
                wait_until(lambda name=router.name: "LOWER_UP" in hub.switch.sh(f"ip link show {name}-b"))
        for host in (hub, *routers) if delay_ms else ():
            hub.switch.sh('ethtool -K "$1" tso off', host.name)
            host.sh(_COALESCE)
        yield hub, machines
