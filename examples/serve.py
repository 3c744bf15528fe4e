"""A small inference engine for Llama models: continuous batching, pages, prefix reuse, and CUDA graphs on a GPU.

python examples/serve.py ["A question" ...]

transformers supplies the weights and the layers around attention. Decoding is greedy.
"""

import argparse
import collections
import dataclasses
import itertools
import math

import torch
import transformers
from torch import Tensor

import unattn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You are a patient teacher of geography and science. Your pupils are ten years old, and they ask whatever comes "
    "into their heads. Answer each question in one short and plain sentence."
)
QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Which planet is closest to the sun?",
    "At what temperature does water boil?",
    "Name the longest river in Africa.",
    "What do plants need to grow?",
]
PAGE = 16  # tokens


@dataclasses.dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then the answer
    limit: int  # the most tokens that it may reach
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # how many of its tokens are in the cache


class Pages:
    """Lends the cache's pages. A full page keeps its contents for later prompts until it is needed again."""

    def __init__(self, count: int) -> None:
        self.free = dict.fromkeys(range(count))  # the longest unused first
        self.users = [0] * count
        self.by_prefix: dict[tuple[int, ...], int] = {}  # all tokens up to the end of a page -> that page

    def lend(self, request: Request) -> bool:
        """Reserves room for the whole answer, so that no request ever has to be stopped."""
        ends = range(PAGE, len(request.tokens), PAGE)  # the last token must run, to give logits
        prefixes = itertools.takewhile(self.by_prefix.__contains__, (tuple(request.tokens[:end]) for end in ends))
        reused = [self.by_prefix[prefix] for prefix in prefixes]
        needed = math.ceil(request.limit / PAGE) - len(reused)
        fresh = [page for page in self.free if page not in reused][:needed]
        if len(fresh) < needed:
            return False
        self.by_prefix = {prefix: page for prefix, page in self.by_prefix.items() if page not in fresh}
        request.pages, request.cached = reused + fresh, len(reused) * PAGE
        for page in request.pages:
            self.users[page] += 1
            self.free.pop(page, None)
        return True

    def advance(self, request: Request, count: int) -> None:
        for index in range(request.cached // PAGE, (request.cached + count) // PAGE):
            self.by_prefix.setdefault(tuple(request.tokens[: (index + 1) * PAGE]), request.pages[index])
        request.cached += count

    def take_back(self, request: Request) -> None:
        for page in reversed(request.pages):  # the first are the likeliest to be reused
            self.users[page] -= 1
            if not self.users[page]:
                self.free[page] = None


class Engine:
    """A step runs up to `budget` tokens of up to `slots` requests, prefill and decoding in one packed batch."""

    def __init__(
        self, model: transformers.LlamaForCausalLM, slots: int = 4, budget: int = 64, pages: int = 256, room: int = 1024
    ) -> None:
        self.model, self.slots, self.budget, self.room = model, slots, budget, min(room, pages * PAGE)
        self.pages, self.graphs = Pages(pages), {}
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        self.reused = 0  # prompt tokens that were found in the cache

        config, device, stop = model.config, model.device, model.generation_config.eos_token_id
        self.stops = stop if isinstance(stop, list) else [stop]
        shape = config.num_hidden_layers, 2, pages, PAGE, config.num_key_value_heads, config.head_dim
        self.cache = torch.empty(shape, dtype=model.dtype, device=device)
        tables = model.model.rotary_emb(torch.empty(0, device=device), torch.arange(self.room, device=device)[None])
        self.rotary = [table[0, :, : config.head_dim // 2].contiguous() for table in tables]
        # A graph reads these at fixed addresses, so each step overwrites them.
        self.ids, self.offsets, self.cached, self.table = (
            torch.zeros(size, dtype=torch.int32, device=device)
            for size in (budget, slots + 1, slots, (slots, math.ceil(self.room / PAGE)))
        )

    def submit(self, prompt: list[int], most_new: int) -> Request:
        if not (prompt and 0 < most_new <= self.room - len(prompt)):
            raise ValueError(f"a prompt and its answer need 1 token each, and must fit in {self.room} together")
        self.waiting.append(Request(list(prompt), len(prompt) + most_new))
        return self.waiting[-1]

    def generate(self, prompts: list[list[int]], most_new: int) -> list[list[int]]:
        requests = [self.submit(prompt, most_new) for prompt in prompts]
        while self.waiting or self.running:
            self.step()
        return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]

    @torch.no_grad()
    def step(self) -> None:
        batch = self.schedule()
        for (request, count), token in zip(batch, self.run(batch), strict=False):
            self.pages.advance(request, count)
            if request.cached == len(request.tokens):  # or more of its prompt is to come
                request.tokens.append(token)
                if token in self.stops or len(request.tokens) == request.limit:
                    self.running.remove(request)
                    self.pages.take_back(request)

    def schedule(self) -> list[tuple[Request, int]]:
        """Each request's number of tokens in this step. Only the newest can be in prefill, so decoding comes first."""
        batch, left = [], self.budget
        while left and len(batch) < self.slots and (len(batch) < len(self.running) or self.admit()):
            request = self.running[len(batch)]
            count = min(len(request.tokens) - request.cached, left)
            batch.append((request, count))
            left -= count
        return batch

    def admit(self) -> bool:
        if not (self.waiting and self.pages.lend(self.waiting[0])):
            return False
        self.reused += self.waiting[0].cached
        self.running.append(self.waiting.popleft())
        return True

    def run(self, batch: list[tuple[Request, int]]) -> list[int]:
        """The next token of each slot."""
        if not batch:
            return []
        slots = batch + [(Request([], 0), 0)] * (self.slots - len(batch))
        ids = [token for request, count in batch for token in request.tokens[request.cached :][:count]]
        self.ids[: len(ids)] = torch.tensor(ids)
        self.offsets[1:] = torch.tensor([count for _, count in slots]).cumsum(0)
        self.cached[:] = torch.tensor([request.cached for request, _ in slots])
        self.table[:] = torch.tensor([x.pages + [-1] * (self.table.shape[1] - len(x.pages)) for x, _ in slots])

        # Only these three numbers are fixed in a graph, so they are rounded to a few values.
        tokens = min(1 << (max(len(ids), self.slots) - 1).bit_length(), self.budget)
        same = sum(len(set(column)) == 1 for column in zip(*(x.pages for x, _ in batch), strict=False))
        shared = PAGE << (same.bit_length() - 1) if same and len(batch) > 1 else 0
        sizes = tokens, 1 if len(ids) == len(batch) else tokens, shared
        if not self.cache.is_cuda:
            return self.forward(*sizes).tolist()
        if sizes not in self.graphs:
            self.forward(*sizes)  # loads the kernels; the replay writes the same keys again
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.graphs[sizes] = graph, self.forward(*sizes)
        graph, result = self.graphs[sizes]
        graph.replay()
        return result.tolist()

    def forward(self, tokens: int, most_queries: int, shared: int) -> Tensor:
        llama, head_dim = self.model.model, self.model.config.head_dim
        batch = dict(page_table=self.table, cumulative_seqlen_Q=self.offsets)
        lengths = self.cached + self.offsets.diff()
        x = llama.embed_tokens(self.ids[:tokens])
        for layer, (key_cache, value_cache) in zip(llama.layers, self.cache, strict=True):
            attn, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (each(normed).view(tokens, -1, head_dim) for each in (attn.q_proj, attn.k_proj, attn.v_proj))
            q = unattn.append_kv(key_cache, value_cache, k, v, self.cached, query=q, rotary=self.rotary, **batch)
            out = unattn.attention(
                q, key_cache, value_cache, is_causal=True, causal_type="bottom_right", layout="thd", **batch,
                seqlens_KV=lengths, max_seqlen_Q=most_queries, max_seqlen_KV=self.room, shared_prefix=shared,
            )  # fmt: skip
            x = x + attn.o_proj(out.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(llama.norm(x[self.offsets[1:] - 1])).argmax(-1)


def chat_prompt(tokenizer: transformers.PreTrainedTokenizerBase, question: str) -> list[int]:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers the questions together, with a small inference engine.")
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default=MODEL, help="the name or folder of a Llama model with a chat template")
    parser.add_argument("--tokens", type=int, default=32, help="the most in an answer")
    arguments = parser.parse_args()

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    if model.config.model_type != "llama":
        parser.error(f"--model must be a Llama model, got {model.config.model_type}")
    engine, prompts = Engine(model), [chat_prompt(tokenizer, question) for question in arguments.questions]
    for question, answer in zip(arguments.questions, engine.generate(prompts, arguments.tokens), strict=True):
        print(f"{question}\n    {tokenizer.decode(answer, skip_special_tokens=True)}")
    print(f"{engine.reused} of {sum(map(len, prompts))} prompt tokens were reused; {len(engine.graphs)} CUDA graphs")


if __name__ == "__main__":
    main()
