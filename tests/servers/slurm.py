"""A SLURM cluster of two nodes, with its own munge, in a temporary folder."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.processes import running, wait_until
from tests.servers.network import free_ports

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
AWKWARD = "my run; $(touch owned) `id` 'a' \"b\" %j\n#SBATCH --nodes=9"
"""A folder's name that would break a script which took it for syntax."""
CONFIG = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=64000 Gres=gpu:2
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=64000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=spot Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime=30
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
GPUS = "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n"
"""SLURM takes any device file for a GPU, and hands it out as one."""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


@contextmanager
def slurm_cluster(monkeypatch):
    with TemporaryDirectory(prefix="slurm", dir="/tmp") as name, ExitStack() as stack:
        folder, host = Path(name), socket.gethostname().split(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=host, ports=free_ports(3)))
        (folder / "gres.conf").write_text(GPUS)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        stack.enter_context(running(munged, folder / "munged.log"))
        wait_until((folder / "munge.socket").exists, 30)
        for daemon in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node1"], ["slurmd", "-D", "-N", "node2"]):
            stack.enter_context(running(daemon, folder / "daemons.log"))
        wait_until(lambda: ask("sinfo", "-h", "-p", "main", "-o", "%D %t") == "2 idle", 60)
        try:
            yield
        finally:
            ask("scancel", "--user=root")
            wait_until(lambda: not ask("squeue", "-h"), 90)
