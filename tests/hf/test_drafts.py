import collections
import copy
import itertools

import pytest
import torch
import transformers

import opir
from opir.hf import decoder, drafters
from opir.hf.library import cache_keyword
from tests.helpers import DEVICE, without_inductor
from tests.hf import families
from tests.hf.models import EAGER, Recorder, fast, prompts, stock, tiny, usual_providers

pytestmark = usual_providers
SLIDING = {"family": "mistral", "sliding_window": 8}
MIXED = {"family": "gemma2", "sliding_window": 5, "num_hidden_layers": 2}


def accelerated(config=EAGER, **settings):
    return opir.hf.accelerate(tiny(**{"num_hidden_layers": 1} | settings), config)


def sibling(model, noise=0.1, tokens=None):
    """An assistant that often agrees with the model, or with no noise always."""
    assistant = opir.hf.restore(copy.deepcopy(model))
    head = assistant.lm_head.weight.data
    head += noise * torch.randn(head.shape, generator=torch.Generator().manual_seed(2)).to(DEVICE)
    assistant.generation_config.num_assistant_tokens = tokens
    return assistant


@pytest.fixture
def rounds(monkeypatch):
    """How many tokens each round of the fast loop adds, the prompt's one first."""
    added = []
    for kind in (drafters.Lookup, drafters.Assistant):

        def accept(self, tokens, real=kind.accept):
            if getattr(self, "_text", True):  # a lookup takes in the prompt this way too
                added.append(len(tokens))
            real(self, tokens)

        monkeypatch.setattr(kind, "accept", accept)
    return added


def assert_plain_tokens(model, drafting, inputs=None, **settings):
    inputs = inputs or prompts(6)
    actual = fast(model, **inputs, **drafting, **settings)
    assert actual.tolist() == stock(model, **inputs, **settings).tolist()
    return actual[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("settings", [{}, SLIDING, MIXED], ids=["full", "sliding", "mixed"])
def test_an_assistant_that_is_sometimes_wrong_gives_the_plain_reply_and_cache(settings, rounds):
    model = accelerated(**settings)
    inputs = {name: held[1:] for name, held in prompts(8, 6).items()}  # with padding
    asked = {"max_new_tokens": 36, "return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    asked |= {"repetition_penalty": 1.3, "suppress_tokens": [9]}
    actual = fast(model, **inputs, **asked, assistant_model=sibling(model, tokens=7))
    expected = stock(model, **inputs, **asked)

    assert 1 in rounds[1:-1] and len(set(rounds)) > 2
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close((actual.scores, actual.logits), (expected.scores, expected.logits), rtol=0, atol=1e-3)
    ours, theirs = (output[cache_keyword(model)] for output in (actual, expected))
    assert (type(ours), ours.get_seq_length()) == (type(theirs), theirs.get_seq_length())
    for a, b in zip(ours.layers, theirs.layers, strict=True):
        # What a padding token holds is never read.
        kept = slice(2 if a.keys.shape[2] > 8 else 0, None)
        torch.testing.assert_close(a.keys[:, :, kept], b.keys[:, :, kept], rtol=0, atol=1e-3)


@pytest.mark.parametrize("settings", [{}, SLIDING], ids=["full", "sliding"])
def test_lookup_gives_the_plain_reply(settings, rounds):
    model = accelerated(**settings, vocab_size=6)
    inputs = {"input_ids": prompts(9)["input_ids"] % 5 + 1}
    assert_plain_tokens(model, {"prompt_lookup_num_tokens": 10}, inputs, max_new_tokens=30)
    assert 1 in rounds[1:-1] and max(rounds) > 2


@pytest.mark.parametrize("text", [[1, 2, 3, 9, 2, 4, 5, 9, 2], [1, 2, 3, 4, 5, 6, 2], [1, 2, 3], [7, 7], [7]])
def test_lookup_drafts_what_transformers_would(text):
    ids = torch.tensor([text], device=DEVICE)
    theirs = transformers.generation.PromptLookupCandidateGenerator(None, 3, 2, max_length=99).get_candidates(ids)[0]
    assert drafters.Lookup(ids, 3, 2).propose(ids, 99).tokens.tolist() == theirs[0, len(text) :].tolist()


def test_a_reply_ends_inside_a_draft(rounds):
    model, streamer, seen = accelerated(), Recorder(), []
    drafting = {"assistant_model": sibling(model, 0)}
    whole = assert_plain_tokens(model, drafting | {"streamer": streamer}, max_new_tokens=9)
    assert rounds == [1, 5, 3]
    assert streamer.seen == [prompts(6)["input_ids"].tolist(), [whole[:1]], [whole[1:6]], [whole[6:]], "end"]

    def criterion(ids, scores):
        seen.append(ids.shape[1])
        return ids[:, -1] == whole[3]

    for ending in ({"eos_token_id": whole[3]}, {"stopping_criteria": [criterion]}):
        rounds.clear()
        assert assert_plain_tokens(model, drafting, max_new_tokens=9, **ending) == whole[:4]
        assert rounds == [1, 3]
    assert seen == [7, 8, 9, 10] * 2


def test_a_processor_of_the_user_sees_only_the_reply(rounds):
    model, seen = accelerated(), []

    def processor(ids, scores):
        seen.append(ids.tolist())
        return scores

    assert_plain_tokens(model, {"assistant_model": sibling(model)}, max_new_tokens=16, logits_processor=[processor])
    assert seen[:16] == seen[16:]
    assert max(rounds) > 1 and min(rounds[1:-1]) < 5


@pytest.mark.parametrize("settings", [{}, SLIDING], ids=["full", "sliding"])
def test_the_caches_grow_in_mid_reply(settings, rounds, monkeypatch):
    monkeypatch.setattr(decoder, "_SHORTEST_CACHE", 32)
    monkeypatch.setattr("opir.hf.reply._FORESEEN_TOKENS", 4)
    model = accelerated(**settings)
    assert_plain_tokens(model, {"assistant_model": sibling(model, 0)}, max_new_tokens=42)
    assert model.generate.decoders._by_rows[1].capacity == 64
    assert rounds[-3:-1] == [5, 5]


def test_a_draft_is_not_padded_past_the_last_position(rounds):
    model = accelerated(family="gpt2", max_position_embeddings=19)
    assert_plain_tokens(model, {"assistant_model": sibling(model, 0, tokens=7)}, max_new_tokens=14)
    assert rounds == [1, 8, 1, 1, 1, 1, 1]


LONGROPE = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("rope", "positions", "expected"),
    [
        ({"rope_type": "longrope", **LONGROPE}, 64, [1, 5, 5, 5, 2]),
        ({"rope_type": "dynamic"}, 16, [1, 5, 5, *[1] * 7]),
    ],
    ids=["longrope", "dynamic"],
)
@pytest.mark.parametrize("length", [6, 8])
def test_a_step_does_not_span_a_change_of_the_rotary_frequencies(rope, positions, expected, length, rounds):
    rope = rope | {"factor": 4.0, "rope_theta": 1e4}
    model = accelerated(rope_parameters=rope, max_position_embeddings=positions, head_dim=16)
    call = prompts(length) | {"max_new_tokens": 18, "return_dict_in_generate": True, "output_logits": True}
    try:
        actual = fast(model, **call, assistant_model=sibling(model, 0))
    except UserWarning as refusal:
        assert "cannot be rewound" in str(refusal)
        pytest.skip("this release's rotary module writes its frequencies at each step")
    assert length == 8 or rounds == expected
    torch.testing.assert_close(actual.logits, stock(model, **call).logits, rtol=0, atol=1e-3)


def test_a_change_to_the_model_in_mid_reply_is_followed(rounds):
    model = accelerated()
    assistant = sibling(model, 0)

    class Hooking(Recorder):
        def put(self, tokens):
            if tokens.shape[1] == 5:
                model.lm_head.register_forward_hook(lambda module, given, logits: logits * 0)

    with pytest.warns(UserWarning, match="eager steps from here on"):
        ids = fast(model, **prompts(6), max_new_tokens=9, assistant_model=assistant, streamer=Hooking())
    assert rounds == [1, 5, 1, 1, 1] and ids[0, -3:].tolist() == [0, 0, 0]


def test_the_heuristic_schedule_lengthens_drafts(rounds):
    model = accelerated()
    assistant = sibling(model, 0, tokens=1)
    assistant.generation_config.num_assistant_tokens_schedule = "heuristic"
    assert_plain_tokens(model, {"assistant_model": assistant}, max_new_tokens=13)
    assert rounds == [1, 2, 4, 6] and assistant.generation_config.num_assistant_tokens == 7


class Chain(torch.nn.Module):
    """A head that ignores the model, and gives the logits of a Markov chain."""

    def __init__(self, model, table):
        super().__init__()
        self.table = torch.tensor(table, device=DEVICE).log()
        model.model.embed_tokens.weight.data = torch.eye(3, model.config.hidden_size, device=DEVICE)
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.data.zero_()
            layer.mlp.down_proj.weight.data.zero_()
        model.lm_head = self

    def forward(self, hidden):
        return self.table[hidden.argmax(-1)]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["assistant", "lookup"])
def test_sampled_replies_have_the_models_distribution(source, rounds):
    model, assistant = accelerated(vocab_size=3), tiny(num_hidden_layers=1, vocab_size=3)
    chain = Chain(model, [[0.5, 0.3, 0.2], [0.25, 0.35, 0.4], [0.45, 0.1, 0.45]])
    Chain(assistant, [[0.2, 0.5, 0.3], [0.5, 0.3, 0.2], [0.3, 0.3, 0.4]])
    drafting = {"assistant_model": assistant} if source == "assistant" else {"prompt_lookup_num_tokens": 3}
    sampling = {"do_sample": True, "temperature": 0.7, "min_p": 0.2, "max_new_tokens": 1000}
    ids = fast(model, torch.tensor([[0, 1, 2]], device=DEVICE), **sampling, **drafting)[0, 2:].tolist()

    counts = torch.zeros(3, 3)
    for pair, count in collections.Counter(itertools.pairwise(ids)).items():
        counts[pair] = count
    wanted = (chain.table.cpu() / 0.7).softmax(-1)
    wanted[2, 1] = 0  # below min_p
    wanted *= counts.sum(1, keepdim=True) / wanted.sum(1, keepdim=True)
    assert {1, 2, 3, 4} <= set(rounds) and counts[2, 1] == 0
    # Chi-squared with five degrees of freedom passes this once in a thousand times.
    assert ((counts - wanted) ** 2 / wanted).nansum() < 20.5


def test_errors_are_the_stock_loops():
    model = accelerated()
    for match, settings in {
        "batch_size = 1": {**prompts(6, 6), "prompt_lookup_num_tokens": 2},
        "Invalid max_matching": {**prompts(6), "prompt_lookup_num_tokens": 0},
        "different tokenizers": {**prompts(6), "assistant_model": tiny(num_hidden_layers=1, vocab_size=200)},
    }.items():
        with pytest.raises(ValueError, match=match):
            fast(model, max_new_tokens=4, **settings)


def test_other_drafts_go_to_the_stock_loop(rounds):
    model = accelerated(num_hidden_layers=2)
    hooked = sibling(model)
    hooked.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="in assistant_model, the model has forward hooks"):
        assert_plain_tokens(model, {"assistant_model": hooked}, max_new_tokens=4)
    with pytest.raises(UserWarning, match="assisted generation with assistant_early_exit"):
        fast(model, **prompts(6), max_new_tokens=4, assistant_early_exit=1)
    assert not rounds


def test_a_state_that_cannot_be_rewound_says_so():
    hybrid = accelerated(family="lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"])
    with pytest.raises(UserWarning, match="loop: the state of Lfm2ForCausalLM cannot be rewound"):
        fast(hybrid, **prompts(6), max_new_tokens=4, prompt_lookup_num_tokens=2)
    with pytest.raises(UserWarning, match="in assistant_model, the state of Lfm2ForCausalLM cannot be rewound"):
        fast(accelerated(), **prompts(6), max_new_tokens=4, assistant_model=hybrid)
    assert_plain_tokens(hybrid, {}, max_new_tokens=4)


def test_a_model_that_treats_several_tokens_otherwise_is_refused():
    class Mixing(torch.nn.Module):
        def forward(self, x):
            return x.flip(1) if x.shape[1] == 5 and not x[0, 0].equal(x[0, 1]) else x

    model = accelerated()
    model.model.norm = Mixing()
    assert_plain_tokens(model, {}, max_new_tokens=3)
    with pytest.raises(UserWarning, match="a step of several tokens gives other logits"):
        fast(model, **prompts(6), max_new_tokens=4, prompt_lookup_num_tokens=2)


def test_a_model_may_be_its_own_assistant(rounds):
    model = accelerated()
    assert_plain_tokens(model, {"assistant_model": model}, max_new_tokens=11)
    assert rounds == [1, 5, 5]


@pytest.mark.slow
def test_an_assistant_is_compiled_once_and_left_as_it_was(no_inductor, rounds):
    model = accelerated(None)
    assistant = tiny("mixtral", num_hidden_layers=1)
    before = set(vars(assistant)), assistant.config._experts_implementation
    for _ in range(2):
        assert_plain_tokens(model, {"assistant_model": assistant}, max_new_tokens=6)
    assert rounds and (set(vars(assistant)), assistant.config._experts_implementation) == before
    assert len(model.generate._last_assistant.decoders.backend.reports) == 1
    assert_plain_tokens(model, {}, max_new_tokens=6)
    assert len(opir.hf.reports(model)) == 2

    own = accelerated(None)
    assert_plain_tokens(model, {"assistant_model": own}, max_new_tokens=6)
    assert (len(opir.hf.reports(model)), len(opir.hf.reports(own))) == (2, 1)


@pytest.mark.parametrize("settings", [{}, SLIDING], ids=["full", "sliding"])
def test_the_callers_cache_ends_as_without_drafts(settings, rounds):
    model = accelerated(**settings)
    ids, results = prompts(9)["input_ids"], []
    for generate, drafting in ((fast, {"assistant_model": sibling(model, tokens=7)}), (stock, {})):
        given = {cache_keyword(model): (cache := transformers.DynamicCache())}
        with torch.no_grad():
            model(ids[:, :5], **given)
        reply = generate(model, ids, attention_mask=torch.ones_like(ids), max_new_tokens=30, **given, **drafting)
        results.append((reply, cache.layers[0].keys, cache.layers[0].values))
    assert max(rounds) > 1
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_the_wide_step_attends_and_writes_in_one_launch_a_layer(cuda_or_stand_in, rounds):
    model = opir.hf.accelerate(families.build("gemma3", dtype=torch.bfloat16))
    assistant = opir.hf.accelerate(sibling(model, 0), EAGER)
    with without_inductor(), opir.ir.set_priority(["cuda", "native"]):
        fast(model, **prompts(6), max_new_tokens=8, assistant_model=assistant)
    assert max(rounds) > 1 and model.generate.decoders._by_rows[1].state.ring
    _, wide = opir.hf.reports(model)
    launches = [(op, name) for op, nodes in wide.selected_impls.items() if "attention" in op for name in nodes.values()]
    assert [("cached_attention" in op, name) for op, name in launches] == [(True, "cuda")] * 2
