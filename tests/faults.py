"""A job on separate hosts, whose last host meets one fault after another."""

import json
import sys
import time
from contextlib import ExitStack, contextmanager
from itertools import count

from tests.processes import COMMAND, record, wait_until, workers_of
from tests.resumption import saved_step, started
from tests.servers.ray_host import PORT, ray_environment, ray_node

FAULTS = ("a cut link", "a killed node", "a frozen worker")
FLAGS = ["--batch-size", "96", "--max-steps", "400", "--patience", "0", "--checkpoint-every", "20", "--device", "cpu"]
SECONDS_TO_END = 180
"""Beyond the heartbeats' timeout."""
_ports = count(29_500)


def strike(fault, host, node):
    """node: the process under which the host's worker runs."""
    if fault == "a cut link":
        host.unplug()
    elif fault == "a killed node":
        host.power_off()
    else:
        (worker,) = workers_of(node)
        worker.suspend()


def repair(fault, host):
    if fault == "a cut link":
        host.plug_in()
    elif fault == "a killed node":
        host.boot()


def seconds_until_named(host, fault, job, timeout, logged_before=0):
    struck = time.monotonic()
    names = [
        f"on {host.name} is cut",
        f"on {host.name} is frozen" if fault == "a frozen worker" else f"node {host.name}",
    ]
    wait_until(
        lambda: job.poll() is not None or any(name in job.log()[logged_before:] for name in names),
        timeout + SECONDS_TO_END,
    )
    assert any(name in job.log()[logged_before:] for name in names), job.log()
    return time.monotonic() - struck


@contextmanager
def torchrun(hosts, *arguments):
    """Yields each host's agent."""
    flags = f"--nnodes {len(hosts)} --master-addr {hosts[0].name} --master-port {next(_ports)}".split()
    with ExitStack() as stack:
        agents = []
        for rank, host in enumerate(hosts):
            agent = [*host.enter, sys.executable, "-m", "torch.distributed.run", *flags, f"--node-rank={rank}"]
            agents.append(stack.enter_context(started("-m", "cluster", *arguments, command=agent)))
        yield agents


def under_torchrun(hosts, dataset, run, faults, timeout):
    """After each fault the job fails on every host, and the next resumes. Returns the seconds to name each."""
    arguments = ["train", dataset, "--out", run, *FLAGS]
    seconds = []
    for fault in faults:
        with torchrun(hosts, *arguments, "--heartbeat-timeout", timeout) as agents:
            agents[0].reach(run, saved_step(run) + 1)
            strike(fault, hosts[-1], agents[-1])
            seconds.append(seconds_until_named(hosts[-1], fault, agents[0], timeout))
            assert all(agent.finish(SECONDS_TO_END)[0] for agent in agents)
            if fault == "a cut link":
                assert f"{hosts[0].name}, has not answered {hosts[-1].name}" in agents[-1].log(), agents[-1].log()
        assert record(run)["state"] == "failed" and hosts[-1].name in record(run)["error"]
        repair(fault, hosts[-1])
        arguments = ["resume", run]
    with torchrun(hosts, *arguments) as agents:
        assert not any(agent.finish()[0] for agent in agents), agents[0].log()
        assert "resuming from step" in agents[0].log()
    return seconds


def under_ray(hosts, dataset, run, faults, timeout):
    """One job restarts after each fault. A node that Ray has lost is started again, as an autoscaler would."""
    head, last = hosts[0], hosts[-1]
    seconds = []
    with ray_environment() as environment, ExitStack() as stack:
        *_, node = (stack.enter_context(ray_node(host, head, environment)) for host in hosts)
        flags = ["--launcher", "ray", "--address", f"{head.address}:{PORT}", "--nodes", len(hosts), "--json"]
        flags += ["--heartbeat-timeout", timeout, "--out", run, *FLAGS]
        job = stack.enter_context(started("train", dataset, *flags, command=[*head.enter, *COMMAND], env=environment))
        for fault in faults:
            job.reach(run, saved_step(run) + 1)
            logged_before = len(job.log())
            strike(fault, last, node)
            seconds.append(seconds_until_named(last, fault, job, timeout, logged_before))
            if fault != "a frozen worker":
                last.power_off()
                last.boot()
                node = stack.enter_context(ray_node(last, head, environment))
        status, out, err = job.finish(600)
    assert status == 0 and json.loads(out)["state"] == "finished" and "resuming from step" in err, err
    return seconds
