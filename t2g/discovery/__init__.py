"""What is found in closed form before the first step: an additive fit, the pairs that interact, and the crosses."""
