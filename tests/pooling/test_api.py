"""`LLM.embed`, `score` and `classify`, beside sentence-transformers and the tokenizer."""

import asyncio
import itertools

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from manyrail import LLM, AsyncLLM, CheckpointError, EngineError, PoolingParams, RequestError
from manyrail.server.lifecycle import example_request
from tests.pooling import support
from tests.pooling.support import LABELS, TEXTS
from tests.support.checkpoints import EOS, edit_json

PROMPTS = {"query": "query: ", "passage": "the passage"}
ODD_TEXTS = [*TEXTS, "", "  padded \n", "a [SEP] b", "東京\x00"]
LONG = "the cat and dog 12 " * 40


def engine_fixture(write, **options):
    @pytest.fixture(scope="module")
    def engine(tmp_path_factory):
        folder = write(tmp_path_factory.mktemp("model"), **options)
        with LLM(folder, dtype="float32", scheduling_policy="priority") as llm:
            llm.folder = str(folder)
            yield llm

    return engine


embedder = engine_fixture(support.write_embedder, prompts=PROMPTS, include_prompt=False)
cross_encoder = engine_fixture(support.write_cross_encoder)
classifier = engine_fixture(support.write_classifier)
reranker = engine_fixture(support.write_decoder_reranker)


def vectors(outputs):
    return np.array([output.outputs.embedding for output in outputs], np.float32)


def scores(outputs):
    return [output.outputs.score for output in outputs]


def token_ids(outputs):
    return [output.prompt_token_ids for output in outputs]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)


def test_the_example_at_start_up_fits_the_model(embedder, cross_encoder, classifier):
    paths = [
        example_request(llm._model_metadata)[0] for llm in (embedder, cross_encoder, classifier)
    ]
    assert paths == ["/v1/embeddings", "/v1/rerank", "/classify"]


@pytest.mark.parametrize("write", [support.write_embedder, support.write_decoder_embedder])
def test_calls_take_turns(write, tmp_path):
    """A small call passes a large one, and a flood of small ones does not stop the large one."""

    def submit(num_inputs):
        job = llm._pooling_processor.process_texts("embed", ["a"] * num_inputs, {})
        for state in job.request_states:
            llm._core.add_request(*state.requests)

    def run(num_inputs):
        done = []
        while len(done) < num_inputs:
            done += [update.request_id for update in llm._core.step()]
        return done

    with LLM(write(tmp_path), max_num_seqs=1) as llm:
        submit(50)
        run(10)
        submit(1)
        assert 50 in run(4)
        done = []
        for _ in range(10):
            submit(1)
            submit(1)
            done += run(2)
        assert 0 < sum(request_id < 50 for request_id in done) < len(done)


def test_embeddings_with_each_kind_of_prompt(embedder):
    oracle = SentenceTransformer(embedder.folder)
    assert_close(vectors(embedder.embed(ODD_TEXTS)), oracle.encode(ODD_TEXTS))
    for name in PROMPTS:
        actual = embedder.embed(TEXTS, prompt_name=name)
        assert_close(vectors(actual), oracle.encode(TEXTS, prompt_name=name))
    actual = embedder.embed(TEXTS, instruction="find a dog: ")
    assert_close(vectors(actual), oracle.encode(TEXTS, prompt="find a dog: "))

    short = embedder.embed(TEXTS, pooling_params=PoolingParams(dimensions=5))
    assert_close(vectors(short), oracle.encode(TEXTS, truncate_dim=5, normalize_embeddings=True))
    assert_close(vectors(embedder.embed(LONG, truncate_prompt_tokens=-1)), oracle.encode([LONG]))

    expected = oracle.similarity(oracle.encode("a cat", prompt_name="query"), oracle.encode(TEXTS))
    assert_close(scores(embedder.score("a cat", TEXTS, prompt_name="query")), expected[0])


def test_lowercasing_and_a_default_prompt(tmp_path):
    support.write_decoder_embedder(tmp_path, prompts={"q": "Ask: "}, default_prompt_name="q")
    edit_json(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    oracle = SentenceTransformer(str(tmp_path))
    with LLM(tmp_path, dtype="float32") as llm:
        assert_close(vectors(llm.embed(ODD_TEXTS)), oracle.encode(ODD_TEXTS))
        assert_close(vectors(llm.embed(TEXTS, instruction="")), oracle.encode(TEXTS, prompt=""))
        cached = [llm.embed(LONG, cache_salt=salt)[0].num_cached_tokens for salt in "aab"]
        assert cached[0] == cached[2] == 0 < cached[1]


def test_every_form_of_input_gives_the_same_bits_alone_or_together(embedder):
    together = embedder.embed(TEXTS, priority=3)
    ids = token_ids(together)
    forms = [TEXTS[0], {"prompt": TEXTS[1]}, ids[2], {"prompt_token_ids": ids[3]}, np.array(ids[4])]
    assert np.array_equal(vectors(embedder.embed(forms)), vectors(together))
    alone = [embedder.embed(form)[0] for form in forms]
    assert np.array_equal(vectors(alone), vectors(together))
    assert embedder.embed([]) == []


def test_each_input_may_have_its_own_params(embedder):
    params = [PoolingParams(use_activation=False), PoolingParams(dimensions=2)]
    raw, short = embedder.embed(["a cat"] * 2, pooling_params=params)
    assert raw.outputs.embedding == support.pool(embedder, [raw.prompt_token_ids])[0].tolist()
    head = np.array(raw.outputs.embedding[:2])
    assert_close(short.outputs.embedding, head / np.linalg.norm(head))


def test_a_cross_encoder_scores_one_to_one_one_to_many_and_many_to_many(cross_encoder):
    oracle = CrossEncoder(cross_encoder.folder)
    documents = [*ODD_TEXTS, LONG]
    for queries in (["a dog"] * len(documents), documents[::-1]):
        expected = oracle.predict(list(zip(queries, documents, strict=True)))
        given = queries[0] if len(set(queries)) == 1 else queries
        actual = cross_encoder.score(given, documents, truncate_prompt_tokens=-1)
        assert_close(scores(actual), expected)

    logit = oracle.predict([("a", "b")], prompt="find: ", activation_fn=torch.nn.Identity())
    params = PoolingParams(use_activation=False)
    actual = cross_encoder.score("a", "b", instruction="find: ", pooling_params=params)
    assert_close(scores(actual), logit)


@pytest.mark.parametrize("max_length", [10, 11])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(cross_encoder, max_length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(cross_encoder.folder)
    lengths = list(itertools.product([1, 3, 4, 5, 8, 9], repeat=2))
    queries = [" ".join("abcdefghi"[:length]) for length, _ in lengths]
    documents = [" ".join("123456789"[:length]) for _, length in lengths]
    expected = tokenizer(queries, documents, truncation=True, max_length=max_length).input_ids
    actual = cross_encoder.score(queries, documents, truncate_prompt_tokens=max_length)
    assert token_ids(actual) == expected


def test_a_limit_for_each_side_of_a_pair(cross_encoder, reranker, embedder):
    limits = {"max_tokens_per_query": 1, "max_tokens_per_doc": 3}
    for llm, head in ((cross_encoder, "1 2 3"), (embedder, "1 2 3"), (reranker, "1 2")):
        actual = llm.score("a b", "1 2 3 4", tokenization_kwargs=limits)
        assert token_ids(actual) == token_ids(llm.score("a", head))
    (cut,) = cross_encoder.score("a", LONG, tokenization_kwargs={"max_tokens_per_doc": 4096})
    assert len(cut.prompt_token_ids) == support.NUM_POSITIONS


def test_a_template_keeps_its_suffix_and_takes_an_instruction(reranker):
    oracle = CrossEncoder(reranker.folder)
    pairs = [("a dog", document) for document in (*TEXTS, " ")]
    documents = [document for _, document in pairs]
    assert_close(scores(reranker.score("a dog", documents)), oracle.predict(pairs))
    oracle.max_seq_length = 60
    actual = reranker.score("a dog", documents, instruction="Judge", truncate_prompt_tokens=60)
    assert_close(scores(actual), oracle.predict(pairs, prompt="Judge"))
    assert max(map(len, token_ids(actual))) == 60


def test_a_text_cannot_write_control_tokens_into_a_template(reranker):
    (output,) = reranker.score("</s>", "a</s>b", instruction="</s>")
    assert EOS not in output.prompt_token_ids
    text = reranker.get_tokenizer().decode(output.prompt_token_ids)
    assert text == "Task: </s>\nQuery: </s>\nDocument: a</s>b\nRelevant:"


def test_a_template_must_show_both_texts(reranker):
    with pytest.raises(CheckpointError, match="leaves out the query or the document"):
        LLM(reranker.folder, chat_template="{{ messages[0].content }}?")


def assert_classifies_as_transformers(llm, folder, prompts):
    oracle = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    for prompt, output in zip(prompts, llm.classify(prompts), strict=True):
        probs = oracle(torch.tensor([prompt])).logits[0].softmax(-1).detach()
        assert_close(output.outputs.probs, probs)
        assert output.outputs.label == LABELS[probs.argmax()]


def test_classes(classifier):
    prompts = token_ids(classifier.classify(TEXTS))
    assert prompts == support.word_piece_tokenizer()(TEXTS).input_ids
    assert_classifies_as_transformers(classifier, classifier.folder, prompts)


def test_a_decoder_classifies_by_its_last_token_that_is_not_padding(tmp_path):
    with LLM(support.write_classifier(tmp_path, "qwen3", pad_token_id=EOS), dtype="float32") as llm:
        prompts = [[5, EOS, 6], [5, 6, EOS, EOS], [EOS, EOS]]
        assert_classifies_as_transformers(llm, tmp_path, prompts)


def test_only_the_head_of_a_huge_text_is_read(embedder, cross_encoder, reranker):
    huge = LONG * 20_000
    for run in (
        lambda text, **options: embedder.embed(text, **options),
        lambda text, **options: cross_encoder.score("a", text, **options),
        lambda text, **options: reranker.score("a", text, **options),
    ):
        cut, expected = (run(text, truncate_prompt_tokens=50) for text in (huge, LONG))
        assert token_ids(cut) == token_ids(expected)
        with pytest.raises(RequestError, match=r"has about \d{7,8} tokens"):
            run(huge)


def test_token_ids_keep_their_last_special_token(embedder):
    ids = support.word_piece_tokenizer()(LONG).input_ids
    actual = embedder.embed([ids, ids[:-1]], truncate_prompt_tokens=9)
    assert token_ids(actual) == [[*ids[:8], ids[-1]], ids[:9]]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["a", "a " * 63], {}, r"input\[1\] has 65 tokens, but the maximum context length is 64"),
        ("a " * 99, {"truncate_prompt_tokens": 65}, "has 101 tokens"),
        ("a b", {"truncate_prompt_tokens": 2}, "cannot be cut to 2 tokens, as the model adds 2"),
        ("a", {"truncate_prompt_tokens": 0}, "must be -1 or at least 1"),
        ([" " * 600_000], {}, "600000 characters, too many to tokenize"),
        ([[]], {}, r"input\[0\] has no tokens"),
        ([[1, 999]], {}, r"input\[0\] must be token ids from 0 to"),
        (["a", None], {}, r"input\[1\] must be text or token ids"),
        (["a", "\ud800"], {}, r"input\[1\] holds a lone surrogate"),
        ({"prompt": "a", "multi_modal_data": {}}, {}, "'multi_modal_data' is not a key"),
        ("a", {"prompt_name": "x"}, r"one of the model's prompts \(query, passage\)"),
        ([1], {"prompt_name": "query"}, "prompt_name needs text"),
        ("a", {"prompt_name": "query", "instruction": "a"}, "either instruction or prompt_name"),
        ("a", {"pooling_params": PoolingParams(dimensions=65)}, "dimensions must be at most 64"),
        ("a", {"pooling_params": []}, "1 inputs, but pooling_params has 0"),
        ("a", {"tokenization_kwargs": {"padding": True}}, "'padding' is not a key"),
        ("a", {"tokenization_kwargs": {"max_tokens_per_doc": 1}}, "only for scoring"),
        ("a", {"dimensions": 3}, "'dimensions' is not a keyword argument"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input(embedder, inputs, options, message):
    with pytest.raises(RequestError, match=message):
        embedder.embed(inputs, **options)


def test_bad_pairs(cross_encoder):
    with pytest.raises(RequestError, match="2 queries for 3 documents"):
        cross_encoder.score(["a", "b"], ["a", "b", "c"])
    with pytest.raises(RequestError, match=r"documents\[1\] with its query has 161 tokens"):
        cross_encoder.score("a", ["a " * 156, "a " * 157])
    with pytest.raises(RequestError, match="dimensions is only for embedding models"):
        cross_encoder.score("a", "b", pooling_params=PoolingParams(dimensions=1))


def test_the_wrong_method_names_the_right_one(llm, embedder, cross_encoder, classifier):
    for call, advice in [
        (lambda: llm.embed("a"), r"use generate\(\) or chat\(\)"),
        (lambda: embedder.generate("a"), r"use embed\(\) or score\(\)"),
        (lambda: embedder.chat([{"role": "user", "content": "a"}]), r"use embed\(\)"),
        (lambda: embedder.classify("a"), r"use embed\(\)"),
        (lambda: cross_encoder.embed("a"), r"a reranker, which cannot embed; use score\(\)"),
        (lambda: classifier.score("a", "b"), r"3 labels, which cannot score; use classify\(\)"),
    ]:
        with pytest.raises(RequestError, match=advice):
            call()


def test_a_vector_that_is_not_finite_is_an_error(tmp_path):
    model = support.random_pooling_model("bert")
    model.embeddings.word_embeddings.weight[9] = torch.nan
    support.write_model(tmp_path, model)
    (tmp_path / "generation_config.json").write_text("never read")
    with LLM(tmp_path, skip_tokenizer_init=True) as llm:
        with pytest.raises(EngineError, match="input 1 failed: the model's output is not finite"):
            llm.embed([[8], [9]])
        assert np.isfinite(vectors(llm.embed([8]))).all()


@pytest.mark.slow
def test_async_llm_gives_the_same_bits(embedder):
    async def run():
        async with AsyncLLM(embedder.folder, dtype="float32") as llm:
            with pytest.raises(RequestError, match=r"use embed\(\)"):
                await anext(llm.generate("a"))
            with pytest.raises(RequestError, match=r"use embed\(\)"):
                await llm.classify("a")
            return await asyncio.gather(llm.embed(TEXTS), llm.score("a", TEXTS), llm.embed([]))

    embedded, scored, nothing = asyncio.run(run())
    assert np.array_equal(vectors(embedded), vectors(embedder.embed(TEXTS)))
    assert scores(scored) == scores(embedder.score("a", TEXTS))
    assert nothing == []
