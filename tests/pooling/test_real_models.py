"""Published embedders and a reranker, against sentence-transformers."""

import numpy as np
import pytest

from manyrail import LLM

pytestmark = pytest.mark.real_model

TOLERANCE = 1e-4
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has a population of 3,520,031 registered inhabitants.",
    "Où est le café le plus proche ? 東京タワーは高い 🙂",
    "no",
    "",
    "The river rises in the hills, and the city grew along both of its banks. " * 40,  # is cut
]


@pytest.mark.parametrize(
    ("name", "max_model_len"),
    [("sentence-transformers/all-MiniLM-L6-v2", 256), ("intfloat/e5-small-v2", 512)],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", TOLERANCE), ("float32", 2e-6)])
def test_an_embedder(name, max_model_len, dtype, tolerance, record_property):
    from sentence_transformers import SentenceTransformer

    with LLM(name, dtype=dtype) as llm:
        assert llm._core.info.max_model_len == max_model_len
        results = llm.embed(TEXTS, truncate_prompt_tokens=-1)
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS, batch_size=1)
    difference = np.abs([each.outputs.embedding for each in results] - expected).max()
    record_property("difference", difference)
    assert difference < tolerance


def test_a_reranker(record_property):
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    with LLM(name) as llm:
        results = llm.score(QUERY, TEXTS, truncate_prompt_tokens=-1)
    expected = CrossEncoder(name, device="cpu").predict([(QUERY, text) for text in TEXTS])
    difference = np.abs([each.outputs.score for each in results] - expected).max()
    record_property("difference", difference)
    assert difference < TOLERANCE
