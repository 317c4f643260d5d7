"""Qwen3-VL's language models: Qwen3 and Qwen3-MoE, with M-RoPE."""

from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.checkpoints.rope_config import with_mrope
from manyrail.models.qwen3 import Qwen3
from manyrail.models.qwen3_moe import Qwen3Moe

_DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 500_000.0}
_MROPE_SECTION = [24, 20, 20]


class Qwen3Vl(Qwen3):
    model_types = ("qwen3_vl_text",)
    multimodal_types = ("qwen3_vl",)
    architectures = ("Qwen3VLForConditionalGeneration",)

    def __init__(self, config: ConfigReader) -> None:
        config = with_mrope(config.with_defaults(**_DEFAULTS), _MROPE_SECTION)
        super().__init__(config.with_values(use_sliding_window=False))


class Qwen3VlMoe(Qwen3Moe):
    model_types = ("qwen3_vl_moe_text",)
    multimodal_types = ("qwen3_vl_moe",)
    architectures = ("Qwen3VLMoeForConditionalGeneration",)

    def __init__(self, config: ConfigReader) -> None:
        config.expect("norm_topk_prob", True)
        config = config.with_defaults(**_DEFAULTS, num_experts=60, num_experts_per_tok=4)
        config = with_mrope(config, _MROPE_SECTION)
        super().__init__(config.with_values(use_sliding_window=False, norm_topk_prob=True))
