"""The steps of a table's preparation, in order: scan, survey, sample, split, fit, encode, shuffle and review.

Each module starts with the function that leads its step. Below it come the tasks, which a cluster may share out.
"""
