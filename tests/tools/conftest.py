import shutil

import pytest

from tests.support.checkpoints import byte_tokenizer
from tests.tools.support import MARKERS, TEMPLATE


@pytest.fixture(scope="package")
def marked(tiny, tmp_path_factory):
    """A random model whose markers are single tokens, and whose template knows tools."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("marked") / "model")
    tokenizer = byte_tokenizer()
    for marker in MARKERS:  # both kinds occur: Mistral's are special, and Qwen's only added
        tokenizer.add_tokens([marker], special_tokens=not marker.startswith("</"))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder
