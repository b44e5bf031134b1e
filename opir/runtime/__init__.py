"""Running graphs: the configuration and the `torch.compile` backend."""
