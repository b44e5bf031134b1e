import io
import re
import warnings

import pytest
import tokenizers
import torch
import transformers

import opir
from opir.hf import loop, support
from opir.tools import chat, cli
from tests.hf.conftest import no_silent_fallback  # noqa: F401
from tests.hf.models import EAGER, stock, tiny, usual_providers
from tests.hf.test_callers_cache import interrupting

pytestmark = usual_providers
TEMPLATE = "{% for m in messages %}{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} {% endfor %}w2"
FORGETFUL = TEMPLATE.replace("m.content", "m.content if m.role == 'user' else 'w3'")


def tokenizer_for(model, template=TEMPLATE):
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(model.config.vocab_size)}, unk_token="w0")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)


def stock_answer(model, tokenizer, messages, tokens=4):
    ids = torch.tensor([tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]], device=model.device)
    output = stock(model, ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens)
    return tokenizer.decode(output[0, ids.shape[1] :])


@pytest.mark.parametrize(
    ("settings", "template", "cached"),
    [({}, TEMPLATE, 7), ({}, FORGETFUL, 4), ({"family": "mistral", "sliding_window": 4}, FORGETFUL, 0)],
    ids=["kept", "cropped", "dropped"],
)
def test_a_later_turn_keeps_as_much_of_the_cache_as_the_template_allows(settings, template, cached, capsys):
    model = opir.hf.accelerate(tiny(**settings), EAGER)
    talk = chat.Chat(model, tokenizer := tokenizer_for(model, template), 4, None)
    assert [talk.reply(text).cached_tokens for text in ("w10 w11", "w12")] == [0, cached]
    expected = [stock_answer(model, tokenizer, talk.messages[:count]) for count in (1, 3)]
    assert capsys.readouterr().out.splitlines() == expected


def test_a_reply_that_is_stopped_leaves_the_conversation_as_it_was(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    model = opir.hf.accelerate(tiny(), EAGER)
    talk = chat.Chat(model, tokenizer := tokenizer_for(model), 4, None)
    talk.reply("w10 w11")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop._Readback, "all_finished", interrupt)
        talk.reply("w20 w21")
    assert talk.reply("w12").cached_tokens == 9
    assert talk.messages[3:] == [{"role": "assistant", "content": stock_answer(model, tokenizer, talk.messages[:3])}]


HYBRID = {"family": "lfm2", "layer_types": ["conv", "full_attention"]}


@pytest.mark.parametrize(("settings", "forward"), [({}, 1), ({}, 2), (HYBRID, 1)])
def test_a_cache_that_the_stock_loop_has_left_half_filled_is_dropped(settings, forward, monkeypatch):
    warnings.filterwarnings("ignore", "opir leaves this call")
    model = opir.hf.accelerate(tiny(**settings), EAGER)
    model.lm_head.register_forward_hook(lambda *_: None)
    talk, last = chat.Chat(model, tokenizer := tokenizer_for(model), 4, None), model.model.layers[-1]
    talk.reply("w10 w11")
    monkeypatch.setattr(last, "forward", interrupting(last.forward, forward))
    with pytest.raises(KeyboardInterrupt):
        talk.reply("w20 w21")
    assert talk.reply("w12").cached_tokens == 0
    assert talk.messages[3]["content"] == stock_answer(model, tokenizer, talk.messages[:3])


@pytest.mark.parametrize(("settings", "tokens", "said"), [(HYBRID, 4, 1), ({}, 1, 0)], ids=["refused", "one token"])
def test_drafts_never_go_to_the_stock_loop_which_would_feed_the_cached_tokens_again(settings, tokens, said, capsys):
    warnings.filterwarnings("ignore", "opir leaves this call")
    model = opir.hf.accelerate(tiny(**settings), EAGER)
    talk = chat.Chat(model, tokenizer := tokenizer_for(model), tokens, None, prompt_lookup_num_tokens=2)
    *_, last = (talk.reply(text) for text in ("w10 w11", "w12"))
    assert (last.cached_tokens, talk._cache.get_seq_length()) == (3 + tokens, last.prompt_tokens + tokens - 1)
    out, err = capsys.readouterr()
    assert out.splitlines() == [stock_answer(model, tokenizer, talk.messages[:count], tokens) for count in (1, 3)]
    assert err.count("Going on without drafts: the state of Lfm2ForCausalLM cannot be rewound") == said


def test_a_model_that_starts_again_past_its_original_length_is_given_the_whole_prompt():
    model = opir.hf.accelerate(tiny("phi3", original_max_position_embeddings=9), EAGER)
    talk = chat.Chat(model, tokenizer := tokenizer_for(model), 4, None)
    assert [talk.reply(text).cached_tokens for text in ("w10 w11", "w12")] == [0, 0]
    assert talk.messages[3]["content"] == stock_answer(model, tokenizer, talk.messages[:3])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    model = tiny()
    model.save_pretrained(tmp_path)
    tokenizer_for(model).save_pretrained(tmp_path)
    monkeypatch.setattr(cli, "accelerate", lambda model: opir.hf.accelerate(model, EAGER))

    def run(*options, typed="w10 w11\nw12\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        status = cli.main(["chat", str(tmp_path), "--dtype", "float32", "--max-new-tokens", "4", *map(str, options)])
        return status, *capsys.readouterr()

    return run


def test_the_command_streams_with_no_code_of_its_own_and_prints_its_figures(run, monkeypatch):
    verdicts, judge = [], support.runs_user_code
    monkeypatch.setattr(support, "runs_user_code", lambda helper: verdicts.append(judge(helper)) or verdicts[-1])
    status, out, err = run(typed="w10 w11\nw12\n/clear\nw10 w11\n/exit\nw12\n")
    first, second, again = out.splitlines()
    assert (status, first, set(verdicts)) == (0, again, {False})
    assert first != second
    assert re.findall(r"\d ms to the first token, [\d.]+ tokens a second; .* cached (\d+)", err) == ["0", "7", "0"]


@pytest.mark.slow
def test_drafts_leave_a_greedy_chat_as_it_is_and_an_adapter_does_not(run, tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(tiny(), settings).save_pretrained(tmp_path / "tuned")
    plain = run()[:2]
    assert run("--lookup", 2)[:2] == run("--draft", tmp_path)[:2] == plain
    status, out, _ = run("--adapter", tmp_path / "tuned")
    assert (status, out == plain[1]) == (0, False)


@pytest.mark.slow
def test_the_chat_samples_if_the_generation_config_says_so(run, tmp_path):
    transformers.GenerationConfig(do_sample=True, temperature=5.0).save_pretrained(tmp_path)
    assert run("--seed", 1)[1] == run("--seed", 1)[1] != run("--seed", 2)[1]


def test_a_model_that_cannot_chat_is_an_error(run, tmp_path, capsys):
    (tmp_path / "chat_template.jinja").unlink()
    status, _, err = run()
    assert (status, "no chat template" in err) == (1, True)
    assert cli.main(["chat", "tiny"]) == 1
    assert "no tokenizer" in capsys.readouterr().err
