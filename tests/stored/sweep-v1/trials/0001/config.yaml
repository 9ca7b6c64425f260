source:
- sweep/dataset
seed: 0
loss: auto
lambda_linear: 0.02
lambda_factors: 0.03
max_rank: 10
reweights: 2
solver: joint
tolerance: 0.01
max_iterations: 2000
model: group-fhim
groups: null
group: []
through:
- 0.3
levels: 1000
search_rows: null
device: cpu
cache_folder: null
cache_gigabytes: 20.0
workers: 1
checkpoint_every: null
checkpoint_minutes: null
keep_checkpoints: 3
