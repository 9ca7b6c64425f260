"""The totals from which `t2g.metrics` computes a table's scores, in memory that does not grow with the rows."""
