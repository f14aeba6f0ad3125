"""Data: the bundled MNIST, readers for users' files, and splits."""
