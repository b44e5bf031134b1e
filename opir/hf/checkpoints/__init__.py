"""Quantised checkpoints: the schemes that store them, and loading and saving models in those."""
