"""The part of the row skeleton that CUDA and Triton share.

A call becomes a `Flow` (which stages run on which rows), then a `Plan` (what to load and store, and where), and
each provider writes its kernel from the plan's `Program`.
"""
