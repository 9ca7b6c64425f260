import pytest

from cluster.families.group_fhim.training import Steps
from cluster.worker.task import TrainingTask

pytestmark = pytest.mark.usefixtures("one_worker_in_process")


def test_a_fit_skips_the_path_that_the_run_before_it_took_and_ends_the_same(t2g, mixed_dataset, tmp_path, monkeypatch):
    computed = []
    run_step = Steps.__call__

    def note_step(steps, name, work):
        if name not in steps.done:
            computed.append(name)
        return run_step(steps, name, work)

    def train(name, warm_starts, *flags):
        computed.clear()
        monkeypatch.setattr(
            "cluster.families.train_worker.TrainingTask", lambda *arguments: TrainingTask(*arguments[:-1], warm_starts)
        )
        options = ["--model", "group-fhim", "--lambda-linear", 0.003, "--out", tmp_path / name]
        assert t2g("train", mixed_dataset.folder, *options, *flags).status == 0
        return (tmp_path / name / "test_predictions.csv").read_bytes()

    monkeypatch.setattr(Steps, "__call__", note_step)
    on_the_path = ["--lambda-factors", 0.01, "--through", 0.03]
    cold = train("cold", {}, *on_the_path)
    assert "through1" in computed
    warm_starts = {}
    train("before", warm_starts, "--lambda-factors", 0.03)
    assert train("warm", warm_starts, *on_the_path) == cold
    assert "through1" not in computed
