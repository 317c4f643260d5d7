"""After warm-up, Triton's JIT meets no specialization that it has not compiled."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.images.gemma import GEMMAS, gemma_model
from tests.images.support import write_image_family


@pytest.mark.slow
@pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
def test_no_request_waits_for_the_compiler(tmp_path):
    family = GEMMAS["gemma4-31b"].with_config(text_config={"max_position_embeddings": 2048})
    folder = write_image_family(tmp_path, family, gemma_model(family))
    ngram = {"method": "ngram", "num_speculative_tokens": 3}
    settings = {"enable_lora": True, "speculative_config": ngram}
    engine = ("cuda", str(folder), family.marker, settings)
    done = subprocess.run(  # the driver that does nothing is set for a whole process
        [sys.executable, "-m", "tests.gpu.warm_traffic", json.dumps([engine])],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (compiled,) = json.loads(done.stdout)
    assert any("reduce_segments" in kernel for kernel in compiled["at start-up"])
    assert compiled["later"] == []
