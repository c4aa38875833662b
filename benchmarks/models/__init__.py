"""PyTorch modules: layers, blocks and whole models."""
