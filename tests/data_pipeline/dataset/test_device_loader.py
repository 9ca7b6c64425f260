import torch

from data_pipeline.dataset.device_loader import GPU_SHARE, stays_resident
from data_pipeline.dataset.loader import BatchLoader


def test_a_trial_keeps_shards_on_a_gpu_only_within_its_share(mixed_dataset, monkeypatch):
    loader = BatchLoader(mixed_dataset, "train", 256)
    memory = 4 * sum(shard.bytes for shard in mixed_dataset.shards["train"])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (memory, memory))
    assert stays_resident(loader, torch.device("cuda"), steps=100)
    monkeypatch.setenv(GPU_SHARE, "0.5")
    assert not stays_resident(loader, torch.device("cuda"), steps=100)
