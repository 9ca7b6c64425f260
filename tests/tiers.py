"""The tests that `make test` leaves to `make test-all`. A path that is not listed here runs in both."""

TIERS = {
    "servers": [
        "cluster/families/test_toy_sweep.py",
        "cluster/launchers/ray/test_private_cluster.py",
        "cluster/launchers/ray/test_two_nodes.py",
        "cluster/launchers/test_hosts.py",
        "cluster/launchers/test_s3.py",
        "cluster/launchers/test_slurm.py",
        # These open their reports in a browser.
        "cluster/families/group_fhim/test_group_fhim.py",
        "cluster/families/items/test_items.py",
        "cluster/families/networks/test_report.py",
    ],
    "slow": [
        "cluster/cli/test_demo.py",
        "cluster/doctor/test_doctor.py",
        "cluster/launchers/test_torchrun.py",
        "cluster/test_real_tables.py",
        "cluster/runs/test_resume.py",
        "cluster/worker/test_workers.py",
        "kernels/test_job.py",
        "t2g/backends/test_triton_compilation.py",
        "test_docs.py",
    ],
}
"""For each marker, files or folders under tests/."""
