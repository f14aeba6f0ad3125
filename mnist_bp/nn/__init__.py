"""The core as a part of PyTorch: autograd Functions, a module and an optimiser."""
