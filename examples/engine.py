"""A serving engine on opir alone: continuous batching, a paged KV cache, chunked prompts and CUDA graphs.

    python examples/engine.py "The capital of France is" "def fibonacci(n):"

Each step runs the model once, on the new tokens of all running requests laid end to end. It decodes greedily.
"""

import argparse
import collections
import itertools
from collections.abc import Iterator, Sequence

import attrs
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import opir
from opir.ir import ops
from opir.layers import RMSNorm, SiluAndMul, get_rope

PAGE_SIZE = 16


class Layer(nn.Module):
    def __init__(self, config: transformers.PreTrainedConfig, pages: int, dtype: torch.dtype) -> None:
        super().__init__()
        hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.heads, self.widths = (heads, size), [heads * size, kv_heads * size, kv_heads * size]
        self.attention_norm = RMSNorm(hidden, config.rms_norm_eps, dtype=dtype)
        self.qkv = nn.Linear(hidden, sum(self.widths), bias=False, dtype=dtype)
        longest, rope = config.max_position_embeddings, config.rope_parameters
        self.rope = get_rope(size, max_position=longest, rope_parameters=rope, dtype=dtype)
        self.out = nn.Linear(heads * size, hidden, bias=False, dtype=dtype)
        self.mlp_norm = RMSNorm(hidden, config.rms_norm_eps, dtype=dtype)
        self.gate_up = nn.Linear(hidden, 2 * inner, bias=False, dtype=dtype)
        self.activation = SiluAndMul()
        self.down = nn.Linear(inner, hidden, bias=False, dtype=dtype)
        for name in ("key_cache", "value_cache"):
            self.register_buffer(name, torch.empty(pages, PAGE_SIZE, kv_heads, size, dtype=dtype), persistent=False)

    def forward(
        self, x: Tensor, residual: Tensor | None, positions: Tensor, slot_mapping: Tensor, *sequences: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, residual = (self.attention_norm(x), x) if residual is None else self.attention_norm(x, residual)
        query, key, value = self.qkv(x).split(self.widths, dim=-1)
        query, key = self.rope(positions, query, key)
        ops.write_paged_cache.inplace(key, value, self.key_cache, self.value_cache, slot_mapping)
        attended = ops.paged_attention(query.view(-1, *self.heads), self.key_cache, self.value_cache, *sequences)
        x, residual = self.mlp_norm(self.out(attended.flatten(1)), residual)
        return self.down(self.activation(self.gate_up(x))), residual


@opir.support_torch_compile
class Model(nn.Module):
    """A decoder with RMSNorm, rotary embeddings and a gated MLP, and with `pages` pages of cache in each layer."""

    def __init__(self, config: transformers.PreTrainedConfig, pages: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.pages = config, pages
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size, dtype=dtype)
        self.layers = nn.ModuleList(Layer(config, pages, dtype) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, dtype=dtype)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, dtype=dtype)
        if config.tie_word_embeddings:
            self.head.weight = self.embedding.weight

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        slot_mapping: Tensor,
        block_tables: Tensor,
        context_lens: Tensor,
        query_start_loc: Tensor,
    ) -> Tensor:
        """The logits after the last token of each sequence."""
        x, residual = self.embedding(tokens), None
        for layer in self.layers:
            x, residual = layer(x, residual, positions, slot_mapping, block_tables, context_lens, query_start_loc)
        last = query_start_loc.narrow(0, 1, len(context_lens)) - 1
        return self.head(self.norm(F.embedding(last, x), F.embedding(last, residual))[0])


_LAYER_WEIGHTS = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def convert(source: transformers.PreTrainedModel, pages: int, config: opir.CompilationConfig) -> Model:
    """A `Model` with the weights of one from transformers, on the same device."""
    settings = source.config
    if getattr(settings, "sliding_window", None) or settings.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        raise ValueError("This engine has no sliding window, and no rotary that follows the length. Add it to Layer.")
    given = source.state_dict()
    weights = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
    state = {f"{name}.weight": given.pop(f"{theirs}.weight") for name, theirs in weights.items()}
    for number, (name, parts) in itertools.product(range(settings.num_hidden_layers), _LAYER_WEIGHTS.items()):
        joined = torch.cat([given.pop(f"model.layers.{number}.{part}.weight") for part in parts])
        state[f"layers.{number}.{name}.weight"] = joined
    if given:
        raise ValueError(f"This engine has no place for {next(iter(given))}. Add it to Layer.")
    with opir.set_current_config(config), source.device:
        model = Model(settings, pages, source.dtype)
    model.load_state_dict(state)
    _compare(model, source)
    return model


@torch.inference_mode()
def _compare(model: Model, source: transformers.PreTrainedModel) -> None:
    """Other architectures have weights of the same names. One eager step on a page of tokens tells them apart."""
    tokens = list(range(PAGE_SIZE))
    with opir.ir.set_priority(["native"]):
        logits = Model.forward(model, *Engine(model).inputs([(Request(tokens, 1, pages=[0]), tokens)]))[0].float()
    expected = source(torch.tensor([tokens], device=source.device)).logits[0, -1].float()
    if not (logits - expected).norm() <= max(16 * torch.finfo(source.dtype).eps, 1e-4) * expected.norm():
        raise ValueError("This engine's layers compute something else than the model's. Add the difference to Layer.")


def compilation_config(device: str) -> opir.CompilationConfig:
    """The model compiles once. On a GPU, each size of step then gets a CUDA graph."""
    mode = opir.CUDAGraphMode.FULL if device.startswith("cuda") else opir.CUDAGraphMode.NONE
    return opir.CompilationConfig(cudagraph_mode=mode, check_guards=False)


@attrs.define(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    reply: list[int] = attrs.Factory(list)
    pages: list[int] = attrs.Factory(list)
    cached: int = 0
    """How many of its tokens are in the cache."""

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + self.max_new_tokens) // PAGE_SIZE)

    def uncached(self) -> list[int]:
        return (self.prompt + self.reply)[self.cached :]


class Engine:
    """A request starts once all the pages that it may need are free. Until then it waits, and so do later ones."""

    def __init__(
        self,
        model: Model,
        stop_tokens: Sequence[int] = (),
        max_requests: int = 16,
        max_length: int = 2048,
        step_sizes: Sequence[int] = (1, 2, 4, 8, 16, 32, 64, 128, 256),
    ) -> None:
        """A step is padded to the next of `step_sizes`, and a prompt is cut into chunks that fit the largest."""
        self.model, self.stop_tokens, self.step_sizes = model, stop_tokens, sorted(step_sizes)
        self.max_requests = min(max_requests, self.step_sizes[-1])
        self.table_width = min(min(max_length, model.config.max_position_embeddings) // PAGE_SIZE, model.pages)
        self.free_pages = list(range(model.pages))
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []

    def add(self, prompt: Sequence[int], max_new_tokens: int) -> Request:
        request = Request(list(prompt), max_new_tokens)
        if not prompt or max_new_tokens < 1 or not all(0 <= token < self.model.config.vocab_size for token in prompt):
            raise ValueError("A request needs a prompt of the model's tokens, and room for at least one new token.")
        if request.pages_needed > self.table_width:
            raise ValueError(
                f"A request can have {self.table_width * PAGE_SIZE} tokens in all. Shorten this one, or raise the "
                "engine's max_length and the model's pages."
            )
        self.waiting.append(request)
        return request

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Run the model once, and return the requests that this has finished."""
        self._admit()
        if not (batch := self._schedule()):
            return []
        choices = self.model(*self.inputs(batch)).argmax(-1).tolist()
        finished = []
        for (request, tokens), choice in zip(batch, choices, strict=False):
            request.cached += len(tokens)
            if request.uncached():  # more chunks of its prompt follow
                continue
            request.reply.append(choice)
            if choice in self.stop_tokens or len(request.reply) == request.max_new_tokens:
                self.running.remove(request)
                self.free_pages += request.pages
                finished.append(request)
        return finished

    def run(self) -> Iterator[Request]:
        """Each request as it finishes. More may be added meanwhile."""
        while self.waiting or self.running:
            yield from self.step()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_requests:
            if self.waiting[0].pages_needed > len(self.free_pages):
                return
            request = self.waiting.popleft()
            request.pages = [self.free_pages.pop() for _ in range(request.pages_needed)]
            self.running.append(request)

    def _schedule(self) -> list[tuple[Request, list[int]]]:
        """The tokens of each request in this step. The oldest come first, so no prompt holds up a reply."""
        batch, room = [], self.step_sizes[-1]
        for request in self.running:
            if tokens := request.uncached()[:room]:
                batch.append((request, tokens))
                room -= len(tokens)
        return batch

    def inputs(self, batch: list[tuple[Request, list[int]]]) -> list[Tensor]:
        """The model's arguments. Their shapes depend on the step's size alone, so one CUDA graph serves each size."""
        tokens, positions, slots, tables, lengths, starts = [], [], [], [], [], [0]
        for request, new in batch:
            places = range(request.cached, request.cached + len(new))
            tokens += new
            positions += places
            slots += [request.pages[place // PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE for place in places]
            tables.append(request.pages + [0] * (self.table_width - len(request.pages)))
            lengths.append(places.stop)
            starts.append(len(tokens))
        size = next(size for size in self.step_sizes if size >= len(tokens))
        # A padding token has no slot, and belongs to no sequence. A padding sequence has no tokens.
        more_tokens, more_sequences = size - len(tokens), min(size, self.max_requests) - len(batch)
        padded = (
            tokens + [0] * more_tokens,
            positions + [0] * more_tokens,
            slots + [-1] * more_tokens,
            tables + [[0] * self.table_width] * more_sequences,
            lengths + [0] * more_sequences,
            starts + starts[-1:] * more_sequences,
        )
        return [torch.tensor(values, dtype=torch.int32, device=self.model.head.weight.device) for values in padded]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", nargs="*", default=["The capital of France is", "def fibonacci(n):"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="bfloat16" if device == "cuda" else "float32"
    )
    parser.add_argument("--pages", type=int, default=256, help=f"the size of the cache, in pages of {PAGE_SIZE} tokens")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    source = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(device)
    engine = Engine(convert(source, options.pages, compilation_config(device)), [tokenizer.eos_token_id])
    for prompt in options.prompts:
        engine.add(tokenizer.encode(prompt), options.max_new_tokens)
    for request in engine.run():
        print(tokenizer.decode(request.prompt + request.reply), end="\n\n")


if __name__ == "__main__":
    main()
