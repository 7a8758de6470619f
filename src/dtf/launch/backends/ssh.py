"""Starting supervisors with ssh."""

import shlex
from collections.abc import Mapping

from dtf.launch.backends.base import RemoteBackend, supervisor_command
from dtf.launch.backends.driver import StartCommands
from dtf.launch.layout import is_here
from dtf.launch.plan import LaunchPlan

_SSH = ("ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=15")


class SshBackend(RemoteBackend):
    """Runs one ssh for each other host, and talks to each supervisor over that command's stdin and stdout."""

    supports_elastic = True

    def start_commands(self, plan: LaunchPlan, counts: Mapping[str, int]) -> StartCommands:
        command = [*supervisor_command(plan.env), "--piped"]
        text = shlex.join(command)
        here = [host for host in counts if is_here(host)]
        if len(here) > 1:  # Namesakes in several domains, of which at most one is this machine.
            here = [host for host in here if "." not in host or host == "127.0.0.1"]
        commands = [command if host in here else [*_SSH, host, text] for host in counts]
        return StartCommands(commands, plan.env, piped=True, forwarded_env=self.portable_variables(plan.env))
