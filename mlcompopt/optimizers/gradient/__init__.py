"""Policy gradients: a warm start that imitates the heuristic, then exploration and updates."""
