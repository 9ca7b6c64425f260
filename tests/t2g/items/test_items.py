"""The item models against their formulas, written out one user and one item at a time."""

import numpy as np
import pytest
import torch
from sklearn.metrics import ndcg_score

from data_pipeline.dataset.catalogue import UNKNOWN, Catalogue, Lists
from data_pipeline.dataset.loader import UserLoader, Users
from t2g.embeddings.row_optimizers import RowAdamW, RowGradients
from t2g.items import item_layers as attention
from t2g.items.item_module import TargetSampler
from t2g.items.item_network import DIRECT_GAIN, ItemNetwork
from t2g.items.item_options import ItemOptions
from t2g.items.ranking import Ranker, RankScores
from tests.logs import events, write_log
from tests.tables import prepared


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return prepared(write_log(tmp_path_factory.mktemp("items") / "log.csv", events(40)), user="who", item="what")


def shaken(dataset, **options):
    network = ItemNetwork(Catalogue(dataset.folder), ItemOptions(width=20, **options)).requires_grad_(False)
    for weights in network.parameters():
        weights.normal_(0, 0.3, generator=torch.Generator().manual_seed(weights.numel()))
    return network


def by_hand(network, history, item):
    (p, q), others, graph = (
        network.table.split(network.items),
        [j for j in history if j != item],
        network.options.item_graph,
    )
    target, direct, neighbours = q[item], 0, [j for j in network.neighbours[item].tolist() if j != UNKNOWN]
    if graph != "none":
        weights = torch.zeros(len(neighbours))
        if graph == "table2graph":
            weights = (q[neighbours] @ network.links.right).relu() @ (q[item] @ network.links.left).relu()
        weights = weights.softmax(0)
        target = target + (weights @ q[neighbours] @ network.update.weights).relu()
        direct = DIRECT_GAIN * network.direct * sum(a for a, j in zip(weights, neighbours, strict=True) if j in others)
    attended = torch.ones(len(others))
    if own := network.attention:
        hidden = attention.GAIN * (p[others] * target)[:, : attention.READ] @ own.weights[:, 0].T + own.bias[:, 0, 0]
        attended = (hidden.relu() @ own.head).exp()
    total = attended @ (p[others] @ target) / attended.sum().sqrt() + direct / len(others) ** 0.5 if others else 0
    return float(network.bias[item] + q[item, -1] + total)


@pytest.mark.parametrize("model", ["fism", "nais"])
@pytest.mark.parametrize("graph", ["none", "fixed", "table2graph"])
def test_scores_follow_the_formula_and_a_target_is_never_in_its_own_history(dataset, model, graph):
    network = shaken(dataset, model=model, item_graph=graph)
    histories = [[], [3], [0, 3, 7, 9], sorted({*network.neighbours[3].tolist(), 3, 11} - {UNKNOWN})]
    items = [0, 3, 5, network.items - 1]
    lists = Lists.of_sizes(np.array(list(map(len, histories))), np.array([x for each in histories for x in each]))
    expected = [[by_hand(network, history, item) for item in items] for history in histories]
    assert Ranker(network).block(lists, np.array(items))[0].numpy() == pytest.approx(
        np.array(expected), rel=1e-3, abs=1e-4
    )


def test_attention_gives_the_same_gradients_when_it_is_computed_again(dataset, monkeypatch):
    network, users, found = (
        shaken(dataset, model="nais").requires_grad_(),
        next(iter(UserLoader(dataset, "train", 9))),
        [],
    )
    for kept in (0, 1 << 30):
        monkeypatch.setattr(attention, "PAIRS_KEPT", kept)
        scores = network(users.history, network.final_targets(torch.arange(50)), True)[0]
        found.append([x.to_dense() for x in torch.autograd.grad(scores.sum(), list(network.parameters()))])
    assert all(torch.allclose(a, b) and a.any() for a, b in zip(*found, strict=True))


@pytest.mark.parametrize("at_once", [16, 4096])
def test_ranks_and_best_items_agree_with_all_scores_and_with_scikit_learn(dataset, monkeypatch, at_once):
    users, network = next(iter(UserLoader(dataset, "test", 99))), shaken(dataset, item_graph="fi-gnn")
    scores, seen = (x.numpy() for x in Ranker(network).block(users.history, np.arange(network.items)))
    monkeypatch.setattr("t2g.items.ranking.TARGETS_AT_ONCE", at_once)
    ranker, metric = Ranker(network), RankScores()
    listed = np.take_along_axis(scores, np.c_[users.item, users.negatives.values.reshape(-1, 99)], axis=1)
    metric.update(ranker.ranks(users))
    expected = ndcg_score(np.eye(100)[[0] * len(listed)], listed, k=10)
    assert expected > 0 and float(metric.compute()["ndcg@10"]) == pytest.approx(expected)
    order = np.argsort(-np.where(seen, -np.inf, scores))
    assert (ranker.ranks_among_all(users.history, users.item) == 1 + np.nonzero(order == users.item[:, None])[1]).all()
    assert (np.concatenate([part[2] for part in ranker.best(users.history, 5)]) == order[:, :5].ravel()).all()


def test_a_tie_counts_against_the_model_and_an_unknown_item_ranks_last(dataset):
    network, negatives = (
        shaken(dataset, item_graph="none"),
        Lists.of_sizes(np.array([3, 3]), np.array([1, UNKNOWN, 2] * 2)),
    )
    network.table.zero_(), network.bias.zero_()
    users = Users(np.arange(2), Lists.of_sizes(np.array([1, 1]), np.array([7, 7])), np.array([0, UNKNOWN]), negatives)
    assert Ranker(network).ranks(users).tolist() == [3, np.inf]
    assert Ranker(network).ranks_among_all(users.history, users.item).tolist() == [network.items - 1, np.inf]


def test_the_jackknife_leaves_out_each_block_of_users_in_turn():
    ranks, blocks, metric = np.array([1, 3, 11, np.inf, 1]), np.array([0, 0, 4, 4, 7]), RankScores()
    metric.update(ranks, blocks)
    assert [each["hr@10"] for each in metric.jackknife()] == pytest.approx([3 / 5, 1 / 3, 1, 2 / 4])
    assert float(metric.compute()["loss"]) == pytest.approx(np.log(33) / 4)


def test_weighted_sampled_targets_stand_for_all_items():
    sampler, totals = TargetSampler(np.random.default_rng(0).zipf(1.5, 200), 40, seed=1), np.zeros(200)
    for step in range(4000):
        items, weights = sampler.draw(step)
        totals[items] += weights
        assert len(items) == 40
    assert totals / 4000 == pytest.approx(np.ones(200), abs=0.3) and sampler.chances.max() == 1


def test_a_row_follows_adamw_over_the_steps_that_touch_it():
    table, random = torch.ones(3, 4), torch.Generator().manual_seed(0)
    ours, theirs = RowAdamW(table, 0.1, 0.3), torch.optim.AdamW([row := torch.ones(4)], 0.1, weight_decay=0.3)
    for step in range(9):
        ours.gradients = [RowGradients(torch.tensor([step % 2]), torch.randn(1, 4, generator=random))]
        if step % 2:
            row.grad = ours.gradients[0].values[0]
            theirs.step()
        ours.step()
    assert torch.allclose(table[1], row, atol=1e-5) and (table[2] == 1).all()
