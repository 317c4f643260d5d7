"""The engine's tokenizer with transformers' interface, which scripts expect."""

from typing import TYPE_CHECKING

from manyrail.text.model_metadata import ModelMetadata

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def copy_tokenizer(model_metadata: ModelMetadata) -> "PreTrainedTokenizerBase":
    from transformers import PreTrainedTokenizerFast

    tokenizer = model_metadata.require_tokenizer("get_tokenizer")
    template = model_metadata.chat_template
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend,
        chat_template=template.source if template else None,
        **tokenizer.special_tokens,
    )
