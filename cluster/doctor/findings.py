"""What each worker has found, kept in the job's folder, and the checks that all of it adds up to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from cluster.doctor.report import Check
from data_pipeline.storage.atomic import read_record, write_record
from data_pipeline.storage.locations import names_in

VERSION = 1
MUST_AGREE = ("table2graph", "torch")


@dataclass
class Findings:
    """One worker's findings. They are saved around every check, so that a crash or a hang loses nothing."""

    rank: int
    host: str
    checks: list[Check] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    unfinished: str | None = None
    """The check that has begun and not ended."""
    done: bool = False

    def save(self, folder: Path) -> None:
        write_record(folder / f"rank-{self.rank}.json", "findings", VERSION, asdict(self))


def read_findings(folder: Path) -> list[Findings]:
    by_worker = []
    for name in names_in(folder):
        if name.startswith("rank-"):
            record = read_record(folder / name, "findings", VERSION)
            record["checks"] = [Check(**check) for check in record["checks"]]
            by_worker.append(Findings(**record))
    return sorted(by_worker, key=lambda findings: findings.rank)


def combined_checks(by_worker: Sequence[Findings]) -> list[Check]:
    """One check of each name, which passes if it passed on every worker that reached it."""
    by_name = defaultdict[str, list[tuple[Findings, Check]]](list)
    for findings in by_worker:
        for check in findings.checks:
            by_name[check.name].append((findings, check))
    combined = {name: _combined(name, results, len(by_worker)) for name, results in by_name.items()}
    disagreement = _disagreement(by_worker)
    if disagreement and combined["versions"].ok:
        combined["versions"] = Check("versions", False, disagreement)
    return list(combined.values())


def _combined(name: str, results: Sequence[tuple[Findings, Check]], world_size: int) -> Check:
    ok = all(check.ok for _, check in results)
    by_message = defaultdict[str, list[Findings]](list)
    for findings, check in results:
        if check.ok == ok:
            by_message[check.message].append(findings)
    lines = [
        message if len(workers) == world_size else f"{describe_workers(workers)}: {message}"
        for message, workers in by_message.items()
    ]
    return Check(name, ok, "\n".join(lines))


def _disagreement(by_worker: Sequence[Findings]) -> str | None:
    for package in MUST_AGREE:
        by_version = defaultdict[str, list[Findings]](list)
        for findings in by_worker:
            if package in findings.versions:
                by_version[findings.versions[package]].append(findings)
        if len(by_version) > 1:
            places = "; ".join(f"{version} for {describe_workers(workers)}" for version, workers in by_version.items())
            return f"{package} differs between nodes: {places}. Install one version on every node."
    return None


def describe_workers(workers: Sequence[Findings]) -> str:
    ranks_by_host = defaultdict[str, list[str]](list)
    for findings in workers:
        ranks_by_host[findings.host].append(str(findings.rank))
    return ", ".join(f"rank {','.join(ranks)} on {host}" for host, ranks in ranks_by_host.items())
