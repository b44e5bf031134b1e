"""Calls in the forms that vLLM's models and engine make."""

import pytest
import torch

import opir
from opir import BatchDescriptor, OpirError
from opir.layers import get_rope


def test_get_rope_takes_the_base_and_the_width_from_the_dictionary():
    parameters = {"rope_type": "default", "rope_theta": 5e5, "partial_rotary_factor": 0.5}
    layer = get_rope(64, max_position=16, is_neox_style=False, rope_parameters=parameters, dtype=torch.float16)
    assert layer is get_rope(64, 32, 16, 5e5, False, None, torch.float16)
    assert get_rope(64, max_position=16, dual_chunk_attention_config=None) is get_rope(64, 64, 16, 10000)
    assert get_rope(64, max_position=16, rope_parameters={"rope_dim": 8}) is get_rope(64, 8, 16, 10000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: get_rope(64, 32), "with these names"),
        (lambda: get_rope(64, 32, True, {"rope_theta": 5e5}), "with these names"),
        (lambda: get_rope(64, max_position=16, rope_scaling={"type": "linear", "factor": 2}), "rope_theta, is None"),
        (lambda: get_rope(64, max_position=16, rope_parameters={"rope_theta": "5"}), "positive numbers"),
        (lambda: get_rope(64, max_position=16, rope_scaling={}, rope_parameters={}), "pass one"),
        (lambda: get_rope(64, max_position=16, dual_chunk_attention_config={"chunk_size": 8}), "dual chunk"),
        (lambda: opir.set_forward_context(1, attn_metadata=2), "pass one"),
        (lambda: BatchDescriptor(4, num_reqs=torch.tensor(2)), "num_reqs is tensor"),
        (lambda: BatchDescriptor(4, 2, "yes"), "Pass a bool"),
    ],
)
def test_a_call_that_could_mean_two_things_is_refused(call, message):
    with pytest.raises(OpirError, match=message):
        call()


def test_the_forward_context_has_vllms_names():
    metadata, descriptor = {"layer": 1}, BatchDescriptor(num_tokens=4, num_reqs=2, uniform=True)
    with opir.set_forward_context(metadata, num_tokens=3, batch_descriptor=descriptor):
        assert opir.get_forward_context().attn_metadata is metadata
        assert opir.get_forward_context().batch_descriptor.num_reqs == 2
    with opir.set_forward_context(attn_metadata=metadata, num_tokens=3):
        assert opir.get_forward_context().metadata is metadata
        assert opir.get_forward_context().batch_descriptor == BatchDescriptor(3)
    assert len({descriptor, BatchDescriptor(4, 2, True), BatchDescriptor(4, 1, True), BatchDescriptor(4)}) == 3
