"""The operations that a step cannot do without: those on real positions, each counted once."""

from types import SimpleNamespace

POSITIONS_PER_SECOND = UNITS_PER_SECOND = 50


def flops_per_audio_second(about, mode, *, lora):
    """A trained matrix takes three products, one under LoRA two, and a frozen start one."""
    sizes, total = SimpleNamespace(**about["sizes"]), 0
    passes = 2 if lora else 3
    for seconds, tokens in about["clips"]:
        speech_to_text = _speech_to_states(sizes, seconds * POSITIONS_PER_SECOND, tokens + 2)
        if mode == "TEXT_TO_SPEECH":
            total += speech_to_text
        else:
            total += passes * (speech_to_text + sizes.model_dim * sizes.text_vocab_size * tokens)
        if mode != "SPEECH_TO_TEXT":
            total += passes * _states_to_units(sizes, tokens + 2, seconds * UNITS_PER_SECOND)
    return 2 * total / sum(seconds for seconds, _ in about["clips"])


def _encoder_layer(width, inner, length):
    """All counts are of multiplications."""
    return (4 * width + 2 * inner + 2 * length) * width * length


def _decoder_layer(width, inner, length, source):
    own = (6 * width + 2 * inner + length + 2 * source) * width * length
    return own + 2 * width * width * source


def _speech_to_states(sizes, positions, tokens):
    width, inner, pooled = sizes.model_dim, sizes.speech_ffn_dim, positions / sizes.adaptor_stride
    conformer = _encoder_layer(width, 2 * inner, positions) + 3 * width * width * positions
    pooling = 4 * sizes.adaptor_kernel_size * width * width * pooled
    adaptor = 2 * width * sizes.adaptor_projection_dim * positions + pooling
    adaptor += _encoder_layer(width, inner, pooled)
    decoder = _decoder_layer(width, sizes.text_decoder_ffn_dim, tokens, pooled)
    return sizes.speech_layers * conformer + adaptor + sizes.text_decoder_layers * decoder


def _states_to_units(sizes, tokens, units):
    width = sizes.model_dim
    encoder = _encoder_layer(width, sizes.t2u_encoder_ffn_dim, tokens)
    decoder = _decoder_layer(width, sizes.t2u_decoder_ffn_dim, units, tokens)
    if sizes.version == "v2":
        decoder = _encoder_layer(width, sizes.t2u_conv_kernel_size * sizes.t2u_conv_dim, units)
    layers = sizes.t2u_encoder_layers * encoder + sizes.t2u_decoder_layers * decoder
    return layers + width * sizes.unit_vocab_size * units
