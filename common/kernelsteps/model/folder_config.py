"""From a config.json of transformers to a Config."""

import math
from dataclasses import replace

from kernelsteps.model.config import Config
from kernelsteps.model.settings import MAX_LAYERS, Settings, check_heads


def read_config(settings: Settings) -> Config:
    """What is absent has the value that transformers would give it."""
    mistral = settings.choice("model_type", ("llama", "mistral")) == "mistral"
    _refuse_variations(settings)
    # transformers 5 moved rope_theta into rope_scaling, and renamed that.
    rope = settings.section("rope_scaling" if settings.get("rope_scaling") else "rope_parameters")
    for place in (settings, rope):
        place.forbid("partial_rotary_factor", "RoPE on only part of a head", neutral=1)
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    config = Config(
        layers=settings.count("num_hidden_layers", most=MAX_LAYERS),
        hidden=hidden,
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=settings.count("head_dim", hidden // heads),
        intermediate=settings.count("intermediate_size"),
        vocab=settings.count("vocab_size"),
        context=_mistral_context(settings) if mistral else _context(settings, 2048),
        eps=settings.number("rms_norm_eps", 1e-6),
        theta=rope.number("rope_theta", settings.number("rope_theta", 10000.0)),
        tied=settings.flag("tie_word_embeddings"),
    )
    check_heads(settings.source, config)
    return replace(config, stretch=_stretch(rope, config))


def _refuse_variations(settings: Settings) -> None:
    settings.choice("hidden_act", ("silu", "swish"), "silu")
    settings.forbid("attention_bias", "biases", neutral=False)
    settings.forbid("mlp_bias", "biases", neutral=False)
    settings.forbid("rope_interleaved", "RoPE on neighbouring pairs", neutral=False)
    settings.forbid(
        "quantization_config", "quantized safetensors. Use the original model, or a GGUF file of it"
    )


def _context(settings: Settings, default: int) -> int:
    return settings.count("max_position_embeddings", default)


def _mistral_context(settings: Settings) -> int:
    """Within its sliding window, a Mistral is a Llama."""
    context = _context(settings, 131072)
    if "sliding_window" not in settings.values:  # whereas a null means that there is none
        return min(context, 4096)
    return min(context, settings.count("sliding_window", context))


def _stretch(rope: Settings, config: Config) -> tuple[float, ...]:
    key = "rope_type" if rope.get("rope_type") else "type"
    kind = rope.choice(key, ("default", "linear", "llama3"), "default")
    if kind == "default":
        return ()
    if kind == "linear":
        return (rope.number("factor"),) * (config.head_dim // 2)
    return _llama3_stretch(rope, config)


def _llama3_stretch(rope: Settings, config: Config) -> tuple[float, ...]:
    """Pairs that turned often in the original context keep their speed. Slow ones lose it."""
    factor = rope.number("factor")
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if many < few:
        raise rope.wrong("high_freq_factor", f"at least low_freq_factor, which is {few}")
    original = rope.count("original_max_position_embeddings", config.context)

    def stretch(frequency: float) -> float:
        turns = original * frequency / math.tau
        if turns >= many:
            return 1.0
        kept = (turns - few) / (many - few) if turns > few else 0.0
        return factor / (1 + kept * (factor - 1))

    return tuple(map(stretch, config.frequencies))
