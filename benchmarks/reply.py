"""The rest of a reply through `accelerate`: the prompt, sampling, a later turn, an adapter and drafts.

    python benchmarks/reply.py results.json [--shape llama-1b] [--only tokens adapter] [--dry-run]

The model is that of generate.py, and a token is timed in the same way. All figures are in milliseconds.
"""

import argparse
import functools
import itertools
import json
import types
import warnings
from pathlib import Path

import torch
import transformers
from generate import LONG, SHAPES, SHORT, build
from timing import median_ms

import opir

PROMPT, TURN, DRAFT = 512, 16, 4
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


def prompt(model, tokens):
    return torch.randint(3, model.config.vocab_size, (1, tokens), device=model.device)


def reply(model, ids, tokens, **more):
    return model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **{"do_sample": False} | more
    )


def per_token(replies):
    """A function that times a token, once `replies(tokens)` has compiled all that it needs."""
    replies(LONG), replies(SHORT)

    def measure():
        long, short = (min(median_ms(functools.partial(replies, n), 1, 1) for _ in range(5)) for n in (LONG, SHORT))
        return (long - short) / (LONG - SHORT)

    return measure


def tokens(model):
    ids = prompt(model, PROMPT)
    tokenizer = types.SimpleNamespace(decode=lambda ids, **_: "a line\n")
    return {
        "greedy token": per_token(lambda n: reply(model, ids, n)),
        "sampled token": per_token(lambda n: reply(model, ids, n, **SAMPLING)),
        "streamed token": per_token(
            lambda n: reply(model, ids, n, streamer=transformers.TextIteratorStreamer(tokenizer))
        ),
    }


def two_tokens(model, lengths):
    """Beside transformers' own loop on its usual cache, where both the prompt and the step are eager."""
    stock = types.SimpleNamespace(generate=functools.partial(type(model).generate, model))
    measures = {}
    for length, (who, replier) in itertools.product(lengths, {"": model, ", stock": stock}.items()):
        once = functools.partial(reply, replier, prompt(model, length), 2)
        median_ms(once, 2, 1)
        measures[f"two tokens after {length}{who}"] = functools.partial(median_ms, once, 1, 7)
    return measures


def first(model):
    return two_tokens(model, [PROMPT])


def prompts(model):
    """The longest comes first, so that one step serves them all."""
    model.config.max_position_embeddings = 16384
    return two_tokens(model, [16000, 8000, 2048, 16])


def turn(model):
    ids = prompt(model, PROMPT + TURN)

    @torch.no_grad()
    def next_turn(count):
        cache = transformers.DynamicCache(config=model.config)
        model(ids[:, :PROMPT], past_key_values=cache)
        reply(model, ids, count, past_key_values=cache)

    return {"token with the caller's cache": per_token(next_turn)}


def step(model):
    """The step that checks a draft, under plain `torch.compile` and on transformers' static cache."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=2 * PROMPT)
    on_gpu = {"mode": "reduce-overhead"} if model.device.type == "cuda" else {"disable": True}
    forward = torch.compile(model.forward, backend="opir", fullgraph=True, dynamic=False, **on_gpu)
    ids, positions = prompt(model, DRAFT + 1), torch.arange(PROMPT, PROMPT + DRAFT + 1, device=model.device)[None]
    with torch.no_grad():
        model(prompt(model, PROMPT), past_key_values=cache)
    once = torch.no_grad()(lambda: forward(input_ids=ids, position_ids=positions, past_key_values=cache))
    median_ms(once, 3, 1)
    return {f"step of {DRAFT + 1} tokens": lambda: median_ms(once, 20, 3)}


def adapter(model):
    import peft

    settings = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, settings).eval()
    ids = prompt(model, PROMPT)
    return {"token with LoRA of rank 16 on every linear": per_token(lambda n: reply(model, ids, n))}


def repeating(model):
    """Make a model repeat its last token at the usual cost: the embedding outweighs what the layers add to it."""
    table = model.get_input_embeddings().weight.data.mul_(1000)
    model.get_output_embeddings().weight.data.copy_(table)
    return model


def drafts(model):
    """What the loop itself allows: each draft is right, and the assistant costs next to nothing."""
    small = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model("llama", vocab_size=model.config.vocab_size, **small)
    assistant = repeating(transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype))
    assistant.to(model.device).eval().generation_config.num_assistant_tokens = DRAFT
    ids = prompt(repeating(model), PROMPT)
    ids[:, :TURN] = ids[:, -2:] = 3
    ways = {
        "without drafts": {},
        f"with lookup of {DRAFT}": {"prompt_lookup_num_tokens": DRAFT},
        f"with an assistant's {DRAFT}": {"assistant_model": assistant},
        f"sampled with an assistant's {DRAFT}": {"assistant_model": assistant, **SAMPLING},
    }
    for name, settings in ways.items():
        sizes = []
        streamer = types.SimpleNamespace(put=lambda new, sizes=sizes: sizes.append(new.numel()), end=lambda: None)
        reply(model, ids, LONG, streamer=streamer, **settings)
        # The prompt's own token comes alone only on the fast loop.
        if sizes[1] != 1 or set(sizes[2:-1]) != {DRAFT + 1 if settings else 1}:
            raise SystemExit(f"The fast loop did not accept each draft {name}. Its rounds added {sizes[1:]} tokens.")
    return {f"token {name}": per_token(functools.partial(reply, model, ids, **more)) for name, more in ways.items()}


CASES = {case.__name__: case for case in (first, prompts, tokens, turn, step, adapter, drafts)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama-1b")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dry-run", action="store_true", help="try the script on the CPU: a tiny model, not compiled")
    options = parser.parse_args()
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Pass --dry-run to try the script on the CPU.")
    warnings.filterwarnings("error", "opir leaves this call|opir runs this prompt|Running without CUDA graphs")
    results = {"device": "CPU, dry run" if options.dry_run else torch.cuda.get_device_name()}
    options.results.write_text(json.dumps(results))  # a bad path fails before the compiles
    config = opir.CompilationConfig(opir.CompilationMode.NONE if options.dry_run else opir.CompilationMode.COMPILE)
    measures = {}
    for name in options.only:
        measures |= CASES[name](opir.hf.accelerate(build(options.shape, options.dry_run), config))
    print("Compiled in full; timing.", flush=True)
    results |= {label: measure() for label, measure in measures.items()}
    print(json.dumps(results, indent=1))
    options.results.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
