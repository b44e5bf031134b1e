"""Hugging Face models. This is the only package that knows transformers, which it imports at the first call."""

from opir.hf.generate import accelerate, reports, restore
from opir.hf.models import SHAPES, load, load_decoder
from opir.hf.single_step import DecodeStep, fp32_logits

__all__ = ["SHAPES", "DecodeStep", "accelerate", "fp32_logits", "load", "load_decoder", "reports", "restore"]
