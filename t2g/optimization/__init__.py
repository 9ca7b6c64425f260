"""What a step reads and changes: the learner, its losses and its optimisers."""
