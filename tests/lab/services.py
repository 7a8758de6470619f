"""Real services on test hosts, from Debian's packages. They end with their hosts."""

import os
import shutil
import subprocess

from tests.lab.commands import wait_until
from tests.lab.hosts import require

_SLURM = """
ClusterName=lab
SlurmctldHost={first.name}({first.address})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/slurm-state
SlurmdSpoolDir={folder}/slurm-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_min_interval=0,batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
GresTypes=gpu
{nodes}
PartitionName=debug Nodes=ALL Default=YES
"""


def ssh(hosts, setting=""):
    """Every host lets every other in. As on many real ones, the shell's start-up file prints a greeting."""
    require("sshd", "ssh", "ssh-keygen")
    folder = hosts[0].folder
    (folder / "home").mkdir()
    (folder / "home/.bashrc").write_text("echo Welcome\n")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    (folder / "known").write_text("* " + (folder / "key.pub").read_text())
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/key\nUserKnownHostsFile {folder}/known\nKexAlgorithms curve25519-sha256\n"
    )
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\nSetEnv HOME={folder}/home\n"
        f"{setting}\n"
    )
    for host in hosts:
        host.sh('mkdir /run/sshd; mount --bind "$1" /etc/ssh/ssh_config', folder / "ssh_config")
        host.serve(shutil.which("sshd"), "-De", "-f", folder / "sshd_config", port=22)


def slurm(hosts):
    """A cluster whose nodes claim four cores and two GPUs each. The GPUs exist only for the scheduler."""
    require("munged", "slurmctld", "slurmd", "sbatch")
    first, folder = hosts[0], hosts[0].folder
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    places = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    first.serve("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *places)
    wait_until((folder / "munge.socket").exists)
    nodes = "\n".join(f"NodeName={host.name} NodeAddr={host.address} CPUs=4 Gres=gpu:2" for host in hosts)
    etc = folder / "etc-slurm"
    etc.mkdir()
    (etc / "slurm.conf").write_text(_SLURM.format(first=first, folder=folder, nodes=nodes))
    (etc / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # So slurmd leaves the machine's cgroups alone.
    (etc / "gres.conf").write_text("Name=gpu File=/run/gpu[0-1] Flags=nvidia_gpu_env\n")
    for host in hosts:
        host.sh('mount --bind "$1" /etc/slurm; mknod /run/gpu0 c 1 3; mknod /run/gpu1 c 1 5', etc)
    first.serve("slurmctld", "-D", port=6817)
    for host in hosts:
        host.serve("slurmd", "-D", port=6818)
    wait_until(lambda: first.sh("env -u SLURM_CONF sinfo -hN -o %t").split() == ["idle"] * len(hosts))


def end_slurm_jobs(host):
    """A job still completes after its srun has returned. Meanwhile Slurm avoids its nodes for the next one."""
    host.sh("env -u SLURM_CONF scancel --quiet --partition=debug")
    wait_until(lambda: not host.sh("env -u SLURM_CONF squeue --noheader"))


def redis(host, *settings, port=6379):
    require("redis-server")
    host.serve("redis-server", "--save", "", "--protected-mode", "no", "--port", port, *settings, port=port)


def s3_variables(server):
    """They lead s3fs to `server`, and nowhere else."""
    found = {"ENDPOINT_URL": server, "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "EC2_METADATA_DISABLED": "true"}
    return {f"AWS_{name}": value for name, value in found.items()}
