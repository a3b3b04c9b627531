"""Burnish turns PyTorch code into readable, verified GPU kernels."""
