"""Finding the priority under which a model runs fastest."""

from opir.tools.tune.result import Tuning
from opir.tools.tune.search import tune, tune_call

__all__ = ["Tuning", "tune", "tune_call"]
