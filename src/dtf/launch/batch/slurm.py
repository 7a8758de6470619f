"""Slurm: its batch script directives, and sbatch, squeue, sacct and scancel."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence

from dtf.cluster.programs import ask
from dtf.errors import UsageError
from dtf.launch.batch.base import ACTIVE, BatchRequest, Scheduler, ScriptParts, Status, format_clock, parse_clock
from dtf.launch.batch.time_limit import default_warning_s
from dtf.units import parse_time


class Slurm(Scheduler):
    """Submits, queries and cancels Slurm jobs. A job that saves ahead of its time limit requeues itself."""

    name, submit_program, directive_prefix = "slurm", "sbatch", "#SBATCH"
    ping_command, ping_answer = ("scontrol", "ping"), " UP"
    array_index_variable = "SLURM_ARRAY_TASK_ID"

    def __init__(self, env: Mapping[str, str]) -> None:
        super().__init__(env)
        #: If this process runs in a job of an array: the array's id, and the job's index.
        self._own_array = env.get("SLURM_ARRAY_JOB_ID"), env.get(self.array_index_variable)

    @staticmethod
    def script_parts(request: BatchRequest, user_directives: list[str]) -> ScriptParts:
        if any(re.match(r"-[oe]|--(output|error)\b", text) for text in user_directives):
            raise UsageError("`dtf logs` looks for NAME-ID.log, so leave out --output and --error. -J sets the name.")
        return ScriptParts(
            directives=_directives(request) + user_directives,  # Slurm takes the last value.
            at_time_limit="requeue",
            prologue=[
                "trap '' USR2",
                '[ -z "$SLURM_RESTART_COUNT" ] || echo "dtf: Slurm has requeued the job, which now starts again."',
            ],
            traps=["trap 'kill -USR2 $!' USR2"],
        )

    def submit(self, script: str) -> str:
        # sbatch lets variables win over the script's directives.
        written = [*re.findall(r"^#SBATCH --([\w-]+)", script, re.MULTILINE), "error", "wait"]
        renamed = {"time": "timelimit", "array": "array_inx"}
        overriding = {"SBATCH_" + renamed.get(name, name).upper().replace("-", "_") for name in written}
        answer = self._run("sbatch", "--parsable", text=script, unset=overriding)
        job_id, _, cluster = self._id_in(answer, r"^(?:Submitted batch job )?(\d+(?:;\S+)?)$").partition(";")
        self.cluster = cluster or None
        return job_id

    @staticmethod
    def task_id(array_id: str, index: int) -> str:
        return f"{array_id}_{index}"

    def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        query = ["--noheader", "--array", "--states=all", "--format=%i|%T||%r", f"--jobs={','.join(ids)}"]
        found = self._parse(self._run("squeue", *query, *self._cluster_flag, excused="Invalid job id"))
        if ended := [job for job in ids if job not in found or found[job].state not in ACTIVE]:
            query = ["--noheader", "--parsable2", "--allocations", "--format=JobID,State,ExitCode,Reason"]
            answer = ask(["sacct", *query, *self._cluster_flag, f"--jobs={','.join(ended)}"], self.env)
            accounts = self._parse(answer.stdout)
            found |= {job: status for job, status in accounts.items() if status.state not in ACTIVE or job not in found}
        return found

    def time_left(self, job_id: str) -> tuple[int, int] | None:
        answer = ask(["squeue", "--noheader", "--format=%A %L %l", f"--jobs={job_id}"], self.env).stdout
        # The id of an array's last job is also that of the whole array.
        found = re.search(rf"^{re.escape(job_id)} (\S+) (\S+)$", answer, re.MULTILINE)
        left_s, limit_s = map(parse_clock, found.groups()) if found else (None, None)
        return (left_s, limit_s) if left_s is not None and limit_s else None

    def requeue(self, job_id: str) -> None:
        """Put a running job back into the queue. Slurm then sends its processes SIGTERM."""
        array_id, index = self._own_array
        if job_id == array_id and index:  # That id alone would requeue the whole array.
            job_id = self.task_id(job_id, int(index))
        self._run("scontrol", "requeue", job_id)

    def cancel(self, job_id: str) -> None:
        self._run("scancel", *self._cluster_flag, job_id)

    @property
    def _cluster_flag(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []

    @staticmethod
    def _parse(table: str) -> dict[str, Status]:
        states = {
            **dict.fromkeys(("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED"), "queued"),
            **dict.fromkeys(("RESV_DEL_HOLD", "SPECIAL_EXIT", "EXPEDITING"), "queued"),
            **dict.fromkeys(("FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED"), "failed"),
            "COMPLETED": "done",
            "CANCELLED": "cancelled",
            "TIMEOUT": "timeout",
            "DEADLINE": "timeout",
        }
        found = {}
        for job, word, code, signal, why in re.findall(r"^([\d_]+)\|(\w+)[^|]*\|(?:(\d+):(\d+))?\|(.*)$", table, re.M):
            state = states.get(word, "running")
            reason = why if state == "queued" else word.lower() if state in ("failed", "running") else ""
            exit_code = (128 + int(signal) if int(signal) else int(code)) if code else None
            found[job] = Status(state, exit_code, "" if reason in ("None", "failed", "running") else reason)
        return found


def _directives(request: BatchRequest) -> list[str]:
    settings = request.settings
    limit_s = math.ceil(parse_time(settings.time) / 60) * 60 if settings.time else None
    is_qos = settings.queue in settings.qos_queues
    values = {
        "job-name": request.name,
        "array": f"0-{len(request.tasks) - 1}" if request.is_array else None,
        "chdir": request.directory if request.tasks else None,  # For the log.
        "output": f"{request.plain_name}-{'%A_%a' if request.is_array else '%j'}.log",
        "open-mode": "append",
        "nodes": request.nodes,
        # A task for each rank, since that is what Slurm hands out cores by.
        "ntasks-per-node": request.ranks_per_node or settings.gpus,
        "cpus-per-task": settings.cpus,
        "gpus-per-node": settings.gpus,
        "partition": None if is_qos else settings.queue,
        "qos": settings.qos or (settings.queue if is_qos else None),
        "account": settings.account,
        "time": limit_s and format_clock(limit_s),
        "signal": f"B:USR2@{default_warning_s(limit_s)}",
    }
    tolerance = ["--no-kill"] if request.spares else []
    # sbatch reads quotes as a shell does, but takes a backslash as an escape even inside them.
    quoted = {key: shlex.quote(str(value).replace("\\", "\\\\")) for key, value in values.items() if value}
    return [*(f"--{key}={value}" for key, value in quoted.items()), "--requeue", *tolerance]
