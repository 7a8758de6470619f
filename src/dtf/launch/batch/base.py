"""Slurm's and PBS's commands, behind the same three verbs."""

import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from dtf.cluster.placement import MPI_PREFIXES, VARIABLES
from dtf.cluster.programs import ask
from dtf.cluster.variables import without_added
from dtf.errors import DtfError, UsageError

ACTIVE = ("queued", "running")

# What describes the job or rank that we may be in. A new job must not take it for its own.
_OUTER = ("SLURM_", "SLURMD_", "SRUN_DEBUG", "PBS_", "TORCHELASTIC_", "PET_", *MPI_PREFIXES)
_OUTER_EXACTLY = {*VARIABLES["torchrun"], "MASTER_ADDR", "MASTER_PORT"}
_SET_BY_JOBS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL", "TMPDIR")
_CLIENT_SETTINGS = (
    *("SLURM_CONF", "SLURM_JWT", "SLURM_MPI_TYPE", "PMIX_MCA_", "PALS_RPC_TIMEOUT"),
    *("PBS_CONF_FILE", "PBS_SERVER", "PBS_DEFAULT", "PBS_EXEC", "PBS_HOME"),
)
# A user's filters and formats for these commands would hide jobs from us.
_QUERY_SETTINGS = ("SQUEUE_", "SACCT_", "SCANCEL_")


@dataclass(frozen=True)
class Status:
    #: queued, running, done, failed, cancelled or timeout; or unknown, once the scheduler has forgotten the job.
    state: str
    exit_code: int | None = None
    #: The scheduler's own words on why it waits, or how it ended.
    reason: str = ""


class Scheduler:
    name: str
    #: The one that it talks to, where a site has several and that is not the default. `submit` may set it.
    cluster: str | None = None

    def __init__(self, env: Mapping[str, str]) -> None:
        in_job = "SLURM_JOB_ID" in env or "PBS_JOBID" in env
        dropped = _OUTER_EXACTLY | {*_SET_BY_JOBS, "NCPUS", "OMP_NUM_THREADS"} if in_job else _OUTER_EXACTLY
        outer = _OUTER if in_job or "TORCHELASTIC_RUN_ID" in env else ()
        self.env = {
            name: value
            for name, value in without_added(env).items()
            if name.startswith(_CLIENT_SETTINGS) or not (name.startswith((*outer, *_QUERY_SETTINGS)) or name in dropped)
        }

    def submit(self, script: str) -> str:
        """The new job's id."""
        raise NotImplementedError

    def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        """Those of the jobs that the scheduler still knows. A DtfError if it does not answer."""
        raise NotImplementedError

    def cancel(self, job_id: str) -> None:
        raise NotImplementedError

    def _run(self, *command: str, text: str = "", excused: str | None = None, unset: Collection[str] = ()) -> str:
        done = ask(command, {name: value for name, value in self.env.items() if name not in unset}, text=text)
        complaints = [line for line in done.stderr.splitlines() if not (excused and re.search(excused, line))]
        if done.returncode and (complaints or not done.stderr):
            fix = "Run this on the cluster's login node." if done.returncode == 127 else ""
            said = "\n".join(complaints) or f"exit code {done.returncode}"
            raise DtfError(f"{command[0]} failed. {fix}".strip() + f"\n{said}")
        return done.stdout

    def _id_in(self, output: str, pattern: str) -> str:
        if found := re.findall(pattern, output, re.MULTILINE):  # Sites' wrappers print notices too.
            return str(found[-1])
        raise DtfError(f"The scheduler's answer names no job: {output!r}. Look in its queue before you submit again.")


class Slurm(Scheduler):
    name = "slurm"

    def submit(self, script: str) -> str:
        # sbatch lets variables win over the script's directives.
        written = [*re.findall(r"^#SBATCH --([\w-]+)", script, re.MULTILINE), "error", "wait"]
        rivals = {"SBATCH_" + {"time": "timelimit"}.get(name, name).upper().replace("-", "_") for name in written}
        answer = self._run("sbatch", "--parsable", text=script, unset=rivals)
        job_id, _, cluster = self._id_in(answer, r"^(?:Submitted batch job )?(\d+(?:;\S+)?)$").partition(";")
        self.cluster = cluster or None
        return job_id

    def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        query = ["--noheader", "--states=all", "--format=%i|%T||%r", f"--jobs={','.join(ids)}", *self._where]
        found = self._parse(self._run("squeue", *query, excused="Invalid job id"))
        if ended := [job for job in ids if job not in found or found[job].state not in ACTIVE]:
            query = ["--noheader", "--parsable2", "--allocations", "--format=JobID,State,ExitCode,Reason", *self._where]
            accounts = self._parse(ask(["sacct", *query, f"--jobs={','.join(ended)}"], self.env).stdout)
            found |= {job: status for job, status in accounts.items() if status.state not in ACTIVE or job not in found}
        return found

    def cancel(self, job_id: str) -> None:
        self._run("scancel", *self._where, job_id)

    @property
    def _where(self) -> list[str]:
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
        for job, word, code, signal, why in re.findall(r"^(\d+)\|(\w+)[^|]*\|(?:(\d+):(\d+))?\|(.*)$", table, re.M):
            state = states.get(word, "running")
            reason = why if state == "queued" else word.lower() if state in ("failed", "running") else ""
            exit_code = (128 + int(signal) if int(signal) else int(code)) if code else None
            found[job] = Status(state, exit_code, "" if reason in ("None", "failed", "running") else reason)
        return found


class Pbs(Scheduler):
    name = "pbs"

    def submit(self, script: str) -> str:
        return self._id_in(self._run("qsub", text=script), r"^(\d+(?:\.[\w.-]+)?)$")

    def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        # Not JSON, which several versions get wrong. Where no history is kept, -x lists nothing at all.
        excused = "Unknown Job Id|has finished|job history"
        found = self._parse(self._run("qstat", "-x", "-f", *ids, excused=excused))
        found = found or self._parse(self._run("qstat", "-f", *ids, excused=excused))
        return {job: found[number] for job in ids if (number := job.partition(".")[0]) in found}

    def cancel(self, job_id: str) -> None:
        self._run("qdel", job_id)

    @staticmethod
    def _parse(listing: str) -> dict[str, Status]:
        found = {}
        # Not by indentation: the shell's exported functions are printed with their line breaks.
        parts = re.split(r"(?m)^Job Id:\s*(\d+)", listing.replace("\n\t", ""))
        for number, body in zip(parts[1::2], parts[2::2], strict=True):
            fields = dict(re.findall(r"^    (\S+) = (.*)$", body, re.MULTILINE))
            letter, comment = fields.get("job_state", ""), fields.get("comment", "")
            text = fields.get("Exit_status") or fields.get("exit_status")
            code = None if text is None else int(text)
            if letter not in ("F", "X", "C"):
                queued = letter in ("Q", "H", "W", "T", "M")
                found[number] = Status("queued", reason=comment) if queued else Status("running")
            elif code == -29 or "walltime" in comment:
                found[number] = Status("timeout")
            elif code is None or "terminated" in comment:
                found[number] = Status("cancelled")
            elif code < 0:
                found[number] = Status("failed", reason=comment)
            else:
                found[number] = Status("failed" if code else "done", code - 128 if code > 256 else code)
        return found


def find_scheduler(name: str | None, env: Mapping[str, str]) -> Scheduler | None:
    """The one named, or else the one whose commands are installed. Slurm comes first, as it can ship a qsub."""
    kinds = {"slurm": (Slurm, "sbatch"), "pbs": (Pbs, "qsub")}
    if name is not None and name not in kinds:
        raise UsageError(f"The scheduler must be slurm or pbs, not {name!r}.")
    installed = (key for key, (_, program) in kinds.items() if shutil.which(program, path=env.get("PATH")))
    name = name or next(installed, None)
    return kinds[name][0](env) if name else None
