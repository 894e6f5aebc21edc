"""Whole models against the same model in float16 torch: checked first, and then timed."""

import functools
import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernelsteps.measure import timer
from kernelsteps.measure.checker import Verdict
from kernelsteps.measure.results import Entry, Race
from kernelsteps.measure.trials import entered, seeded
from kernelsteps.model import generation, shapes
from kernelsteps.model import weights as loading
from kernelsteps.model.decoder import W4A8, Cache, Decoder, Kernels
from kernelsteps.model.generation import LAST, NONE
from kernelsteps.model.io.checkpoint import Checkpoint
from kernelsteps.model.reference import Reference
from kernelsteps.model.weights import Layer, Weights
from kernelsteps.ops.attention.api import flash_attention
from kernelsteps.ops.gemm.api import matmul
from kernelsteps.ops.linear.api import linear
from kernelsteps.ops.small.decoder_steps import sample
from kernelsteps.ops.small.elementwise import fill
from kernelsteps.runtime import devices

PEER, READING = "float16 torch", "only reading the Q4_0 weights"
CONTEXT, ANSWER = 512, 256  # tokens before the one that is decoded, and room in the cache for more
# The logits' distance from torch's on the same weights, as a share of their size. Rounding to
# float16 gives a tenth of the first, and rounding activations to 8 bits half of the second.
BOUND, EIGHT_BIT_BOUND = 0.03, 0.15

Run = Callable[[], Tensor]  # gives the logits of the last token


def largest() -> Checkpoint:
    """Of which this card has room for all the formats at once."""
    name = shapes.LARGE if devices.get_device_memory_info().total > 60e9 else shapes.SMALL
    return shapes.random(name, shapes.CONFIGS[name])


@dataclass(frozen=True)
class Task:
    """From `tokens[start:]` to the choice of the next, with the earlier ones in the cache."""

    tokens: Tensor
    start: int

    @classmethod
    def of(cls, checkpoint: Checkpoint, new: int, start: int) -> "Task":
        """The task of running `new` random tokens after `start` others."""
        generator, vocab = seeded(), checkpoint.config.vocab
        tokens = torch.randint(vocab, (start + new,), generator=generator, device=generator.device)
        return cls(tokens.int(), start)

    def filled(self, decoder: Decoder) -> Cache:
        """A cache that holds the earlier tokens."""
        cache = Cache(decoder.weights, len(self.tokens) + ANSWER)
        if self.start:
            decoder(self.tokens[: self.start], cache, NONE)
        return cache

    def ours(self, decoder: Decoder) -> Run:
        """Each call first winds the cache back."""
        cache, new = self.filled(decoder), self.tokens[self.start :]
        token = torch.zeros_like(cache.length)

        def run() -> Tensor:
            fill(cache.length, self.start)
            sample(logits := decoder(new, cache, LAST), token, cache.length, 0.0, 0)
            return logits

        return run

    def torchs(self, weights: Weights) -> Run:
        """It is told the length beforehand, which spares it a mask."""
        model = Reference(weights, torch.float16, len(self.tokens))
        if self.start:
            model(self.tokens[: self.start], 0, NONE)

        def run() -> Tensor:
            (logits := model(self.tokens[self.start :], self.start, LAST)).argmax()
            return logits

        return run

    def entry(self, name: str, decoder: Decoder, runs: dict[str, Run]) -> Entry:
        """Check it, and if it is right add it to `runs`."""

        def trial() -> Verdict:
            run, expected = self.ours(decoder), self.torchs(decoder.weights)().float()
            distance = float((run() - expected).norm() / expected.norm())
            share = distance / (EIGHT_BIT_BOUND if "Q8_1" in name else BOUND)
            if not share <= 1:
                return Verdict(1, share, f"its logits are {distance:.1%} away from torch's")
            runs[name] = run
            return Verdict(0, share)

        return entered("linear", name, trial)

    def outcome(
        self,
        study: str,
        model: str,
        entries: list[Entry],
        runs: Mapping[str, Callable[[], object]],
        graphs: bool = True,
    ) -> Race:
        """Time the runs. The last entry is the peer."""
        if graphs:
            timings = timer.race({name: _on_any_set(run) for name, run in runs.items()})
        else:
            timings = timer.race_directly(runs)
        *timed, peer = (e.model_copy(update={"seconds": timings.get(e.kernel)}) for e in entries)
        return Race(
            ladder=study,
            kind="dispatch",
            dtype="float16",
            layout=model,
            shape=(len(self.tokens) - self.start, len(self.tokens)),
            peer=peer,
            entries=tuple(timed),
        )


def _on_any_set(run: Callable[[], object]) -> timer.Rival:
    return lambda _: run()  # one set of buffers will do, since the weights are far beyond L2


def formats(checkpoint: Checkpoint) -> dict[str, Decoder]:
    """The library's own choices, in each format."""
    q4_0 = loading.load(checkpoint, "q4_0")
    return {
        "Q4_0": Decoder(q4_0),
        "Q4_0 × Q8_1": Decoder(q4_0, W4A8),
        "NF4": Decoder(loading.load(checkpoint, "nf4")),
        "float16": Decoder(loading.load(checkpoint, "float16")),
    }


def stages(checkpoint: Checkpoint, decoding: bool) -> dict[str, Decoder]:
    """Each stage's own products and attention. The small kernels are always step 7's."""
    halves, q4_0 = loading.load(checkpoint, "float16"), loading.load(checkpoint, "q4_0")
    floats = _for_the_first_rungs(halves)

    def dense(weights: Weights, product: str, attention: str) -> Decoder:
        multiply = functools.partial(matmul, trans_b=True, kernel=product)
        return Decoder(weights, Kernels(multiply, _attention(attention)))

    def packed(product: str, attention: str, activations: str | None = None) -> Decoder:
        multiply = functools.partial(linear, activations=activations, kernel=product)
        return Decoder(q4_0, Kernels(multiply, _attention(attention)))

    flash = "attention_decode" if decoding else "attention_mma"
    return {
        "Step 1: float32, no tiles": dense(floats, "gemm_coalesced", "attention_naive"),
        "Step 2: tiles": dense(floats, "gemm_warp_tiles", "attention_tiled"),
        "Step 3: float16 tensor cores": dense(halves, "gemm_swizzled", "attention_tiled"),
        "Step 4: Q4_0": packed("w4a16_mma", "attention_tiled"),
        "Step 5: Q4_0 × Q8_1": packed("w4a8_mma", "attention_tiled", "q8_1"),
        "Step 6: Q4_0, FlashAttention": packed("w4a16_mma", flash),
        "Step 7: the library's choices": Decoder(q4_0),
    }


def _attention(kernel: str) -> Callable[..., object]:
    return functools.partial(flash_attention, kernel=kernel)


def _for_the_first_rungs(weights: Weights) -> Weights:
    """They read float32, stored as K x N. Anything else would be copied in every call."""

    def turned(matrix: object) -> Tensor:
        return torch.as_tensor(matrix).T.contiguous().float().T

    layers = tuple(
        Layer(first, turned(qkv), turned(o), second, turned(gate_up), turned(down))
        for first, qkv, o, second, gate_up, down in weights.layers
    )
    return replace(weights, layers=layers, head=turned(weights.head), dtype=torch.float32)


def _checked(
    task: Task, decoders: Mapping[str, Decoder], plain: Weights
) -> tuple[list[Entry], dict[str, Run]]:
    runs: dict[str, Run] = {}
    entries = [task.entry(name, decoder, runs) for name, decoder in decoders.items()]
    return [*entries, Entry(kernel=PEER, status="ok")], runs | {PEER: task.torchs(plain)}


def race_formats(study: str, new: int) -> Race:
    """As in `Llama.generate`, decoding is a graph. Prefill is not, so its host time counts."""
    checkpoint, decoding = largest(), new == 1
    task = Task.of(checkpoint, new, CONTEXT * decoding)
    counts = None if decoding else footprint(checkpoint, new)
    decoders = formats(checkpoint)
    entries, checked = _checked(task, decoders, decoders["float16"].weights)
    runs: dict[str, Callable[[], object]] = dict(checked)
    entries[0] = entries[0].model_copy(update={"counts": counts})
    if decoding:
        size = sum(matrix.nbytes for matrix in decoders["Q4_0"].weights.matrices())
        noise = torch.randn(size // 4, device=task.tokens.device)
        runs[READING] = functools.partial(timer.read, noise)
        entries.insert(-1, Entry(kernel=READING, status="ok", counts={"bytes": size}))
    return task.outcome(study, checkpoint.name, entries, runs, graphs=decoding)


def race_stages(study: str, new: int) -> Race:
    """All in graphs, on a model that is small enough for float32."""
    checkpoint = shapes.random(shapes.SMALL, shapes.CONFIGS[shapes.SMALL])
    task = Task.of(checkpoint, new, CONTEXT * (new == 1))
    decoders = stages(checkpoint, decoding=new == 1)
    plain = next(one.weights for one in decoders.values() if one.weights.dtype == torch.float16)
    return task.outcome(study, checkpoint.name, *_checked(task, decoders, plain))


def footprint(checkpoint: Checkpoint, prompt: int) -> dict[str, int]:
    """The most that torch holds during an answer in Q4_0, and what weights and cache take."""
    tokens = Task.of(checkpoint, prompt, 0).tokens.tolist()
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    # On a stream that nothing else uses, it cannot borrow the gaps in memory that was held before.
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        weights = loading.load(checkpoint, "q4_0")
        torch.cuda.reset_peak_memory_stats()
        list(generation.continuation(Decoder(weights), tokens, ANSWER, 0.0, 0))
    needed = weights.nbytes + Cache.bytes_for(weights, prompt + ANSWER)
    return {"prompt": prompt, "held": torch.cuda.max_memory_reserved() - before, "needed": needed}
