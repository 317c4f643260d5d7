"""What scripts import from `vllm.inputs`."""

from manyrail.frontend.params import Prompt as PromptType
from manyrail.frontend.params import TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
