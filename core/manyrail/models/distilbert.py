"""DistilBERT: BERT under other names, without token types."""

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.layers.pooling_head import Dense
from manyrail.models.bert import Bert


class DistilBert(Bert):
    model_types = ("distilbert",)
    architectures = (
        "DistilBertModel",
        "DistilBertForMaskedLM",
        "DistilBertForSequenceClassification",
    )
    renames = (
        (r"^distilbert\.", ""),
        (r"^transformer\.layer\.", "layers."),
        (r"\.attention\.(q|k|v|o)(?:ut)?_lin\.", r".self_attn.\1_proj."),
        (r"\.sa_layer_norm\.", ".post_attention_layernorm."),
        (r"\.ffn\.lin1\.", ".mlp.up_proj."),
        (r"\.ffn\.lin2\.", ".mlp.down_proj."),
        (r"\.output_layer_norm\.", ".post_feedforward_layernorm."),
        *Bert.renames,
    )
    unused_modules = (
        "embeddings",
        "vocab_transform",
        "vocab_layer_norm",
        "vocab_projector",
        "pre_classifier",
        "classifier",
    )
    has_token_types = False

    def __init__(self, config: ConfigReader) -> None:
        super().__init__(
            config.with_values(layer_norm_eps=1e-12).with_aliases(
                hidden_size="dim",
                intermediate_size="hidden_dim",
                num_attention_heads="n_heads",
                num_hidden_layers="n_layers",
                hidden_act="activation",
            )
        )

    def classifier_layers(self, num_labels: int) -> dict[str, sdk.Module]:
        return {
            "pre_classifier": Dense(self.hidden_size, self.hidden_size, activation="relu"),
            "classifier": Dense(self.hidden_size, num_labels),
        }
