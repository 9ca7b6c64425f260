"""The steps of a table's preparation, in order: survey, row_sample, split_plan, fit_encoder and encode.

Each module starts with the function that leads its step. Below it come the tasks, which a cluster may share out.
"""
