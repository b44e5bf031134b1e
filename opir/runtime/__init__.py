"""Running graphs: the backend, piecewise compilation, CUDA graphs and the decorators."""
