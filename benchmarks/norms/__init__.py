"""Single norms and their fused forms."""
