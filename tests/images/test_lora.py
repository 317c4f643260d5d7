"""Adapters that peft writes for a multimodal model, against peft's answers on images."""

import pytest
from safetensors.torch import load_file, save_file

from manyrail import RequestError
from tests.images.gemma import GEMMAS
from tests.images.support import IMAGE_FAMILIES, ImageOracle, picture, write_image_family
from tests.lora.support import (
    SCORED,
    assert_matches_peft,
    engine,
    run_each,
    with_adapter,
    write_adapter,
)

pytestmark = pytest.mark.slow


def without_tower_updates(folder):
    """As training on text alone leaves them."""
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name, tensor in tensors.items():
        if "lora_B" in name and "language_model" not in name and "text_model" not in name:
            tensor.zero_()
    save_file(tensors, path)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "ministral-3", "gemma3"])
def test_an_adapter_takes_images_unless_it_changes_the_tower(tmp_path, name):
    family = (IMAGE_FAMILIES | GEMMAS)[name]
    folder = write_image_family(tmp_path / "model", family)
    base = ImageOracle.load(folder, family).model
    everywhere = write_adapter(tmp_path / "everywhere", base)
    on_text = write_adapter(tmp_path / "on_text", base, seed=1)
    without_tower_updates(tmp_path / "on_text")
    prompt = family.prompt("What is {}?", picture(30, 20))

    with engine(folder) as llm:
        results = run_each(llm, [on_text, None], prompt, SCORED)
        for request, result in zip([on_text, None], results, strict=True):
            ImageOracle(family, with_adapter(base, request)).assert_matches(prompt, result)

        with pytest.raises(RequestError, match="'everywhere' takes no images, as it changes the"):
            run_each(llm, [everywhere], prompt)
        assert_matches_peft(base, [everywhere], run_each(llm, [everywhere]))
