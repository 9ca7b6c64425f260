"""The LightningModule under a user's own Trainer."""

from itertools import combinations

import pytest
import torch
from lightning.pytorch import Trainer
from sklearn.metrics import roc_auc_score

from data_pipeline import TableDataModule
from data_pipeline.dataset.schema import RARE
from data_pipeline.synthetic import KINDS, generate
from t2g import ModelOptions, Table2GraphModule
from tests.tables import prepared, split_rows, write_csv

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")


def fit(dataset, steps, **options):
    data = TableDataModule(dataset.folder)
    module = Table2GraphModule(data, ModelOptions(**options))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_steps=steps, limit_val_batches=0, **quiet)
    trainer.fit(module, data)
    return module, trainer.test(module, data, verbose=False)[0]


def test_the_graph_ranks_the_true_pairs_of_equation_8_first(tmp_path):
    generate("equation8", 20_000, tmp_path / "t.csv")
    module, scores = fit(prepared(tmp_path / "t.csv", target="y"), 1000)
    weights, pairs = module.adjacency() + module.adjacency().T, list(combinations(range(10), 2))
    truth = [(f"x{i}", f"x{j}") in KINDS["equation8"].pairs for i, j in pairs]
    assert roc_auc_score(truth, [weights[pair] for pair in pairs]) >= 0.97
    assert scores["test_r2"] > 0.97


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "bf16"},
        {"graphs": 0},
        {"reward": "paper", "hidden": 0, "graph": "factorized", "self_loops": False, "lambda1": 1e-4},
    ],
    ids=["default", "bf16", "no sampling", "as printed"],
)
def test_each_form_learns_an_interaction_that_no_additive_model_can(mixed_dataset, options):
    assert fit(mixed_dataset, 120, **options)[1]["test_auc"] > 0.88


@pytest.mark.parametrize("option", ["lambda1", "lambda2", "lambda3"])
@pytest.mark.parametrize("reward", ["sampled", "paper"])
def test_each_lambda_acts_on_the_graph(mixed_dataset, option, reward):
    without, strong = (fit(mixed_dataset, 10, reward=reward, **{option: value})[0].adjacency() for value in (0, 1.0))
    assert (without - strong).abs().max() > 0.005


def test_a_step_changes_only_the_rows_that_it_touches_and_the_rare_code_is_trained(mixed_dataset):
    module, _ = fit(mixed_dataset, 1, scan=False, crosses=0)
    embedding = module.network.embedding
    codes = next(iter(TableDataModule(mixed_dataset.folder).train_dataloader())).codes
    touched = {*(codes + embedding.starts).flatten().tolist(), *(embedding.starts + RARE).tolist()}
    changed = set(embedding.table.any(dim=1).nonzero().flatten().tolist())
    assert changed <= touched and len(changed) < len(embedding.table) and embedding.table.grad is None
    assert RARE not in split_rows(mixed_dataset, "train").codes[:, 2]
    assert fit(mixed_dataset, 10)[0].network.embedding.table[embedding.starts[2] + RARE].any()


def test_the_seed_decides_the_model(mixed_dataset):
    first, again, other = (fit(mixed_dataset, 5, seed=seed)[0].network.head.weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("values", [[0.5, 1.5], ["a", "b"]])
def test_a_table_with_one_feature_trains(tmp_path, values):
    dataset = prepared(write_csv(tmp_path / "t.csv", {"x": values * 100, "y": [0, 1] * 100}), target="y")
    assert fit(dataset, 20)[1]["test_auc"] == 1


def test_a_wide_table_takes_the_factorized_graph():
    assert ModelOptions().for_table(50, 4301).graph == "factorized"
    assert ModelOptions().for_table(45_000_000, 39).graph == "free"


def test_the_graphs_penalties_fade_with_the_rows_unless_they_are_given():
    small, large = (ModelOptions(lambda1=0.0).for_table(rows, 39) for rows in (4000, 2_500_000))
    assert (small.lambda2, large.lambda2, large.lambda1) == (0.003, 0.0003, 0)
