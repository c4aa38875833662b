"""The norm layers of `torch.nn`, on pynorm's kernels.

Our options have defaults on the class and the layers keep no other state, so a PyTorch layer
becomes ours, and back, by assigning its `__class__`. Constructors pass on keywords that they do
not name, which later PyTorch releases have added.
"""
