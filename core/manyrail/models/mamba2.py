"""Mamba2, and Codestral Mamba: state-space layers alone, with no attention and no MLP."""

from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.decoder import Decoder, MixerLayer
from manyrail.layers.mamba2 import Mamba2Keys, Mamba2Mixer, read_mamba2
from manyrail.layers.norm import NormConfig

BACKBONE_NAMES = (
    (r"\bbackbone\.", ""),
    (r"\bembeddings?\.", "embed_tokens."),
    (r"\bnorm_f\.", "norm."),
)
"""`Model.renames` for the names that Mamba's authors chose."""

MAMBA2_KEYS = Mamba2Keys(
    activation="hidden_act",
    num_heads=("num_heads", 128),
    head_size=("head_dim", 64),
    num_groups=("n_groups", 8),
    state_size=("state_size", 128),
    kernel_size=("conv_kernel", 4),
    bias="use_bias",
    conv_bias="use_conv_bias",
)

# Nothing in the model limits its context. The default is the one that Codestral Mamba states.
_DEFAULT_CONTEXT = 262_144
_LONGEST_CONTEXT = 16_777_216


def read_norm(config: ConfigReader) -> NormConfig:
    return NormConfig(config.size("hidden_size"), config.number("layer_norm_epsilon", 1e-5))


class Mamba2(Decoder):
    model_types = ("mamba2",)
    architectures = ("Mamba2ForCausalLM",)
    renames = BACKBONE_NAMES

    def __init__(self, config: ConfigReader) -> None:
        # `norm_before_gate` is not read: Codestral's config sets it, but the model gates first.
        config.expect("rms_norm", True)
        norm = read_norm(config)
        mixer = read_mamba2(config, MAMBA2_KEYS, norm)
        layers = [MixerLayer(Mamba2Mixer(mixer), norm) for _ in range(config.num_layers)]
        super().__init__(config.with_values(max_position_embeddings=_DEFAULT_CONTEXT), layers, norm)
        self.max_position_embeddings = _LONGEST_CONTEXT
        self.unsupported = mixer.unsupported
