"""PBS: its batch script directives, and qsub, qstat and qdel."""

import os
import re
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress

from dtf.cluster.programs import ask
from dtf.errors import UsageError
from dtf.launch.batch.base import BatchRequest, Scheduler, ScriptParts, Status, format_clock, parse_clock
from dtf.units import parse_time

#: By default, the longest time between two updates of what a running job has used.
_POLL_S = 120


class Pbs(Scheduler):
    """Submits, queries and cancels PBS jobs."""

    name, submit_program, directive_prefix = "pbs", "qsub", "#PBS"
    ping_command = ("qstat", "-B")
    needs_environment_file = True
    array_index_variable = "PBS_ARRAY_INDEX"

    @staticmethod
    def script_parts(request: BatchRequest, user_directives: list[str]) -> ScriptParts:
        epilogue = []
        if request.environment and not request.keeps_environment:
            epilogue = [
                "# PBS may run a stopped job again, and the other jobs of an array need the file too.",
                f'[ -n "$stopped$PBS_ARRAY_INDEX" ] || rm -f {shlex.quote(str(request.environment))}',
            ]
        return ScriptParts(
            directives=user_directives[::-1] + _directives(request),  # PBS takes the first value.
            at_time_limit="stop",
            on_term="stopped=1",
            # PBS itself may hand over the output only when the job has ended.
            redirect=[f'exec >>"{request.plain_name}-${{PBS_JOBID%%.*}}.log" 2>&1'],
            epilogue=epilogue,
        )

    def submit(self, script: str) -> str:
        return self._id_in(self._run("qsub", text=script), r"^(\d+(?:\[\])?(?:\.[\w.-]+)?)$")

    @staticmethod
    def task_id(array_id: str, index: int) -> str:
        return array_id.replace("[]", f"[{index}]")

    def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        # Not JSON, which several versions get wrong. Where no history is kept, -x lists nothing at all.
        excused = "Unknown Job Id|has finished|job history"
        found = self._parse(self._run("qstat", "-x", "-f", *ids, excused=excused))
        found = found or self._parse(self._run("qstat", "-f", *ids, excused=excused))
        return {job: found[number] for job in ids if (number := job.partition(".")[0]) in found}

    def time_left(self, job_id: str) -> tuple[int, int] | None:
        fields = dict(re.findall(r"^    (\S+) = (.*)$", ask(["qstat", "-f", job_id], self.env).stdout, re.MULTILINE))
        if not (limit_s := parse_clock(fields.get("Resource_List.walltime", ""))):
            return None
        # The server learns the time used only when it polls the job's first node, which may be two minutes ago.
        used_s: float = parse_clock(fields.get("resources_used.walltime", "")) or 0
        with suppress(ValueError, OverflowError):
            since_start_s = time.time() - time.mktime(time.strptime(fields.get("stime", "")))
            used_s = min(max(used_s, since_start_s), used_s + _POLL_S)
        return limit_s - int(used_s), limit_s

    def cancel(self, job_id: str) -> None:
        self._run("qdel", job_id)

    @staticmethod
    def _parse(listing: str) -> dict[str, Status]:
        found = {}
        # Not by indentation: the shell's exported functions are printed with their line breaks.
        parts = re.split(r"(?m)^Job Id:\s*(\d+(?:\[\d*\])?)", listing.replace("\n\t", ""))
        for number, body in zip(parts[1::2], parts[2::2], strict=True):
            fields = dict(re.findall(r"^    (\S+) = (.*)$", body, re.MULTILINE))
            letter, comment = fields.get("job_state", ""), fields.get("comment", "")
            text = fields.get("Exit_status") or fields.get("exit_status")
            code = None if text is None else int(text)
            if letter not in ("F", "X", "C"):
                queued = letter in ("Q", "H", "W", "T", "M")
                found[number] = Status("queued", reason=comment) if queued else Status("running")
            elif code in (-29, os.EX_TEMPFAIL) or "walltime" in comment:
                found[number] = Status("timeout", code if code == os.EX_TEMPFAIL else None)
            elif code is None and letter == "X" and "terminated" not in comment:
                continue  # While its array runs, PBS may not say how a job has ended. The job's log does.
            elif code is None or "terminated" in comment:
                found[number] = Status("cancelled")
            elif code < 0:
                found[number] = Status("failed", reason=comment)
            else:
                found[number] = Status("failed" if code else "done", code - 128 if code > 256 else code)
        return found


def _directives(request: BatchRequest) -> list[str]:
    settings = request.settings
    if settings.qos:
        raise UsageError("PBS has no --qos. Name a queue with -q.")
    ranks = request.ranks_per_node or settings.gpus
    chunk = {"ncpus": (settings.cpus or 1) * (ranks or 1) if ranks or settings.cpus else None, "ngpus": settings.gpus}
    select = ":".join([f"select={request.nodes}", *(f"{key}={value}" for key, value in chunk.items() if value)])
    named = {"-q": settings.queue, "-A": settings.account}
    return [
        f"-N {request.plain_name}",
        f"-l {select}",
        "-l place=scatter",
        *([f"-l walltime={format_clock(parse_time(settings.time))}"] if settings.time else []),
        *(f"{flag} {shlex.quote(value)}" for flag, value in named.items() if value),
        "-j oe",
        *([f"-J 0-{len(request.tasks) - 1}", "-r y"] if request.is_array else []),
        *(["-W tolerate_node_failures=all"] if request.spares else []),
    ]
