"""A trained run put to work: evaluate, predict, explain and export."""
