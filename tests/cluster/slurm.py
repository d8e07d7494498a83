"""A real SLURM of two nodes on loopback, with all its files in one scratch folder."""

import getpass
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.cluster.jobs import free_port, wait_for
from tests.support import ROOT

CONF = """\
ClusterName=ci
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
MessageTimeout=30
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=32 RealMemory=500000 Gres=gpu:4
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=32 RealMemory=500000 Gres=gpu:4
PartitionName=debug Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, conf):
        self.conf = conf

    @property
    def environment(self):
        own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        return own | {"SLURM_CONF": str(self.conf), "PYTHON": sys.executable}

    def call(self, *command, cwd=None):
        done = subprocess.run(command, env=self.environment, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def submit(self, folder, options, script, *arguments):
        """Submit from `folder`, which stands for the checkout. The job's output goes to folder/log."""
        (folder / "launch").symlink_to(ROOT / "launch")
        (folder / "log").touch()
        self.folder = folder
        command = ["sbatch", "--parsable", "--output=log", *options, f"launch/{script}", *arguments]
        return self.call(*command, cwd=folder).strip()

    def show(self, job, field):
        return re.findall(rf"\b{field}=(\S+)", self.call("scontrol", "show", "job", job))

    def runs(self, argument):
        """Whether a process of the latest job has this argument."""
        for process in psutil.process_iter(["cmdline"]):
            with suppress(psutil.Error):
                if argument in (process.info["cmdline"] or []) and process.cwd() == str(self.folder):
                    return True
        return False

    def end_state(self, job):
        """Wait until every task has ended. A requeued one is spared SLURM's two minutes of waiting."""

        def ended():
            states = self.show(job, "JobState")
            if "BeginTime" in self.show(job, "Reason"):
                time.sleep(2)  # a node refuses a job in the second in which it revoked the job's credential
                self.call("scontrol", "update", f"JobId={job}", "StartTime=now")
            return not {"PENDING", "RUNNING", "COMPLETING", "CONFIGURING"} & set(states) and set(states)

        (state,) = wait_for(ended, seconds=400, pause=0.5)
        print((self.conf.parent / "log").read_text()[-3000:])  # shown if the test fails
        return state


@contextmanager
def two_nodes():
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        ports = [free_port() for _ in range(3)]
        (root / "slurm.conf").write_text(CONF.format(root=root, user=getpass.getuser(), ports=ports))
        (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-3]\n")
        for index in range(4):
            (root / f"gpu{index}").touch()
        (root / "munge.key").write_bytes(os.urandom(128))
        slurm, log = Slurm(root / "slurm.conf"), root / "log"

        def start(*command):
            output = stack.enter_context(log.open("a"))
            daemon = subprocess.Popen(command, env=slurm.environment, stdout=output, stderr=output)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "-F", "--force", *(f"--{option}={root}/munge.{end}" for option, end in files.items()))
        wait_for((root / "munge.socket").exists, explain=log.read_text)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: slurm.call("sinfo", "-ho", "%D %t") == "2 idle\n", 60, log.read_text, pause=0.5)
        try:
            yield slurm
        finally:
            slurm.call("scancel", "--partition=debug")
            wait_for(lambda: not slurm.call("squeue", "-h"), pause=0.5)
