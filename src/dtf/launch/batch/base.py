"""What all batch schedulers share: the batch script, and the interface to submit, query and cancel jobs."""

import re
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dtf.cluster.placement import MPI_PREFIXES, VARIABLES
from dtf.cluster.programs import ask, last_line
from dtf.cluster.variables import without_added
from dtf.errors import DtfError, UsageError
from dtf.sites.settings import Settings

ACTIVE = ("queued", "running")
#: The last line of a job's log. Schedulers forget exit codes, Slurm within minutes if it keeps no accounts.
FAREWELL = "dtf: the job ended with exit code"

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
    """The state of a batch job, in terms that all schedulers share."""

    #: queued, running, done, failed, cancelled or timeout; or unknown, once the scheduler has forgotten the job.
    state: str
    exit_code: int | None = None
    #: The scheduler's own words on why it waits, or how it ended.
    reason: str = ""


@dataclass(frozen=True)
class ArrayTask:
    """One job of a job array."""

    #: Its working directory.
    directory: Path
    #: The arguments of the `dtf` command, after those of the request.
    words: Sequence[str]
    variables: Mapping[str, str]


@dataclass(frozen=True)
class BatchRequest:
    """Everything that goes into one job's batch script."""

    name: str
    directory: Path
    #: The arguments of the `dtf` command.
    words: Sequence[str]
    nodes: int
    #: On the fullest node, if the user said.
    ranks_per_node: int | None
    settings: Settings
    #: The file that holds the submitter's environment, where the scheduler does not carry that.
    environment: Path | None = None
    #: Whether that file is to outlast the job, as the user may submit the script again.
    keeps_environment: bool = False
    #: How many of the `nodes` stand by. With any, the job has to outlive the loss of a node.
    spares: int = 0
    #: With two or more, the job is an array.
    tasks: Sequence[ArrayTask] = ()

    @property
    def is_array(self) -> bool:
        """Whether the script runs as several jobs."""
        return len(self.tasks) > 1

    @property
    def plain_name(self) -> str:
        """The name in the characters that PBS allows, and that are safe in a file's name."""
        return re.sub(r"[^A-Za-z0-9_.+-]+", "_", self.name).lstrip(".+-")[:100] or "job"

    def log(self, job_id: str) -> Path:
        """The path of the job's log."""
        return self.directory / f"{self.plain_name}-{job_id.partition('.')[0]}.log"


@dataclass(frozen=True)
class ScriptParts:
    """The lines of a batch script that differ from one scheduler to the next."""

    #: Without their prefix.
    directives: Sequence[str]
    #: The launcher's --at-time-limit.
    at_time_limit: str
    #: A shell statement that runs on SIGTERM, before the signal is passed on to dtf.
    on_term: str = ""
    #: Lines that send the output to the job's log, unless a directive does.
    redirect: Sequence[str] = ()
    #: Lines before the user's setup, once dtf has started, and after dtf has ended with `$code`.
    prologue: Sequence[str] = ()
    traps: Sequence[str] = ()
    epilogue: Sequence[str] = ()


class Scheduler:
    """A batch scheduler, used through its command-line programs."""

    name: str
    #: The program that submits a job. The scheduler counts as installed if that is on the PATH.
    submit_program: str
    directive_prefix: str
    #: Holds a job's index in its array, from 0.
    array_index_variable: str
    #: A command that asks whether the scheduler is up, and text that it prints if so.
    ping_command: Sequence[str]
    ping_answer = ""
    #: Whether the submitter's environment has to reach a job in a file.
    needs_environment_file = False
    #: The cluster to talk to, where a site has several and this is not the default. `submit` may set it.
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

    @staticmethod
    def script_parts(request: BatchRequest, user_directives: list[str]) -> ScriptParts:
        """This scheduler's lines of the batch script. The user's directives must override dtf's."""
        raise NotImplementedError

    def write_script(self, request: BatchRequest) -> str:
        """The bash script that runs a job."""
        settings, prefix = request.settings, self.directive_prefix
        modules = [f"module load {shlex.join(name.split())}" for name in settings.modules]
        setup = [*settings.setup.splitlines(), *modules]
        user_directives = [re.sub(rf"^{prefix}\b", "", raw.strip()).strip() for raw in settings.directives]
        parts = self.script_parts(request, user_directives)
        if bad := [text for text in parts.directives if not text.startswith("-") or not text.isprintable()]:
            raise UsageError(
                f"{bad[0]!r} is not a directive. Write one line that begins with a dash, such as --mem=64G."
            )
        lines = [
            "#!/bin/bash -l" if setup else "#!/bin/bash",
            *(f"{prefix} {text}" for text in parts.directives),
            "",
            f"cd {shlex.quote(str(request.directory))} || exit",
            *parts.redirect,
            f"""trap 'echo "{FAREWELL} $?"' EXIT""",
            *parts.prologue,
        ]
        if request.environment:
            advice = "dtf: this node cannot read that file. Set XDG_STATE_HOME to a shared folder, and submit again."
            lines.append(f"source {shlex.quote(str(request.environment))} || {{ echo '{advice}'; exit 1; }}")
        if request.tasks:
            lines += ["", *self._choice_of_task(request)]
        if setup:
            lines += ["", "# A module that does not load ends the job here.", "trap 'exit' ERR", *setup, "trap - ERR"]
        lines.append("")
        if settings.site:
            lines.append(f"export DTF_SITE={shlex.quote(settings.site)}")
        lines += [
            f"export DTF_AT_TIME_LIMIT={parts.at_time_limit}",
            f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"',
            shlex.join([sys.executable, "-m", "dtf", *request.words]) + (' "${words[@]}" &' if request.tasks else " &"),
            "# The scheduler may signal this shell alone, and the ranks need the signal in order to save.",
            f"trap '{parts.on_term}; kill -TERM $!' TERM" if parts.on_term else "trap 'kill -TERM $!' TERM",
            "trap 'kill -USR1 $!' USR1",
            *parts.traps,
            "while kill -0 $! 2>/dev/null; do wait $!; done",
            "wait $!",
            "code=$?",
            *parts.epilogue,
            'exit "$code"',
        ]
        return "\n".join(lines) + "\n"

    def _choice_of_task(self, request: BatchRequest) -> list[str]:
        """Lines that enter the directory of this job's task, export its variables and put its arguments in `words`."""
        lines = [f'case "${self.array_index_variable}" in' if request.is_array else "case 0 in"]
        for index, task in enumerate(request.tasks):
            exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in task.variables.items())
            enter = f"cd {shlex.quote(str(task.directory))} || exit"
            lines.append(f"{index}) {enter}; {exports}words=({shlex.join(task.words)}) ;;")
        return [*lines, "esac"]

    def why_unreachable(self) -> str | None:
        """What the scheduler's client says if the scheduler does not answer. None if it answers."""
        answer = ask(self.ping_command, self.env, timeout_s=15)
        if answer.returncode == 0 and self.ping_answer in answer.stdout:
            return None
        return last_line(answer.stderr) or answer.stdout.strip().partition("\n")[0]

    def submit(self, script: str) -> str:
        """Submit a batch script, and return the new job's id."""
        raise NotImplementedError

    @staticmethod
    def task_id(array_id: str, index: int) -> str:
        """The id of one job of an array, from the id that `submit` has returned."""
        raise NotImplementedError

    def statuses(self, ids: Sequence[str]) -> dict[str, Status]:
        """The status of each job that the scheduler still knows. Raises DtfError if it does not answer."""
        raise NotImplementedError

    def time_left(self, job_id: str) -> tuple[int, int] | None:
        """The seconds that a running job has left, and its whole limit. None if there is no limit, or no answer."""
        raise NotImplementedError

    def cancel(self, job_id: str) -> None:
        """Remove the job from the queue, or end it if it is running."""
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


def parse_clock(text: str) -> int | None:
    """The seconds in a scheduler's [[DAYS-]HOURS:]MINUTES:SECONDS. None for anything else, such as UNLIMITED."""
    if not (found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text.strip())):
        return None
    return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))


def format_clock(seconds: int) -> str:
    """A duration as HH:MM:SS."""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
