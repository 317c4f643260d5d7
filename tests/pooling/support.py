"""Small random pooling models, written by transformers, with sentence-transformers' files."""

import json
import string

import numpy as np
import tokenizers
import torch
import transformers

from manyrail.sdk.scheduling import Request
from manyrail.sdk.step import PoolingSpec
from tests.support.checkpoints import EOS, byte_tokenizer, edit_json, random_config

HIDDEN_SIZE = 64
NUM_POSITIONS = 160
LABELS = ("negative", "neutral", "positive")
PAIR_TEMPLATE = (
    "{% for message in messages %}"
    "{{ {'system': 'Task', 'query': 'Query', 'document': 'Document'}[message.role] }}: "
    "{{ message.content }}\n"
    "{% endfor %}Relevant:"
)
YES, NO = 88, 77
TEXTS = ["a cat", "Dogs chase the red ball, twice.", "no", "the quick brown fox " * 3, "Café 12"]

_CHARACTERS = string.ascii_lowercase + string.digits
_WORD_PIECES = [
    *("[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"),
    *_CHARACTERS,
    *(f"##{character}" for character in _CHARACTERS),
    *".,:?!",
    *("the", "cat", "dog", "query", "passage", "東"),
]
_SIZES = {
    "vocab_size": len(_WORD_PIECES),
    "hidden_size": HIDDEN_SIZE,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": NUM_POSITIONS,
    "pad_token_id": 1,
}
_BERT = _SIZES | {"intermediate_size": 96}
_NO_SPECIAL_TOKENS = {f"{name}_token_id": None for name in ("bos", "eos", "cls", "sep")}
ENCODERS = {
    "bert": _BERT,
    "roberta": _BERT | {"type_vocab_size": 1},
    "xlm-roberta": _BERT | {"type_vocab_size": 1},
    "camembert": _BERT | {"type_vocab_size": 1},
    "distilbert": _SIZES | {"hidden_dim": 96},
    "mpnet": _BERT,
    "modernbert": _BERT | _NO_SPECIAL_TOKENS | {"num_hidden_layers": 4, "local_attention": 12},
}


def word_piece_tokenizer():
    """Lowercases, and has a piece for each letter and digit."""
    vocabulary = {piece: index for index, piece in enumerate(_WORD_PIECES)}
    return transformers.BertTokenizer(vocabulary, model_max_length=NUM_POSITIONS)


def random_pooling_model(family, auto_class=transformers.AutoModel, **changes):
    """`family` is in `ENCODERS`, or a variant of decoder. Every parameter is random."""
    if family in ENCODERS:
        config = transformers.AutoConfig.for_model(family, **ENCODERS[family] | changes)
    else:
        config = random_config(family, **changes)
    return randomized(auto_class.from_config(config))


def randomized(module):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in module.requires_grad_(False).named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        spread = 0.4 if parameter.ndim == 1 or "relative" in name else 0.12
        parameter.normal_(float(is_gain), spread, generator=generator)
    return module.eval()


def write_model(folder, model):
    model.save_pretrained(folder)
    is_encoder = model.config.model_type in ENCODERS
    (word_piece_tokenizer() if is_encoder else byte_tokenizer()).save_pretrained(folder)
    return folder


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, *modules, transformer=None, **model_options):
    """Takes a kind and a config for each module after the Transformer, and the latter's config."""
    entries = [("Transformer", "")]
    for index, (kind, config) in enumerate(modules, 1):
        entries.append((kind, f"{index}_{kind}"))
        if config is not None:
            write_json(folder / f"{index}_{kind}" / "config.json", config)
    packages = {"LogitScore": "sentence_transformers.cross_encoder.modules"}
    listed = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"{packages.get(kind, 'sentence_transformers.models')}.{kind}",
        }
        for index, (kind, path) in enumerate(entries)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", transformer or {"do_lower_case": False})
    write_json(folder / "config_sentence_transformers.json", model_options)
    return folder


def pooling_module(mode="mean", size=HIDDEN_SIZE, **options):
    return "Pooling", {"word_embedding_dimension": size, "pooling_mode": mode, **options}


NORMALIZE = ("Normalize", None)


def write_embedder(folder, family="bert", max_seq_length=64, include_prompt=True, **model_options):
    """Mean pooling, normalized. `model_options` are such as `prompts`."""
    write_model(folder, random_pooling_model(family))
    pooling = pooling_module(include_prompt=include_prompt)
    transformer = {"max_seq_length": max_seq_length}
    return write_modules(folder, pooling, NORMALIZE, transformer=transformer, **model_options)


def write_classifier(folder, family="bert", labels=LABELS, **changes):
    auto_class = transformers.AutoModelForSequenceClassification
    model = random_pooling_model(family, auto_class, id2label=dict(enumerate(labels)), **changes)
    return write_model(folder, model)


def write_cross_encoder(folder, family="bert", **changes):
    """One label, so its score is a sigmoid."""
    return write_classifier(folder, family, ["LABEL_0"], **changes)


def write_decoder_embedder(folder, variant="qwen3", **model_options):
    """As Qwen3-Embedding is stored: a causal LM's name, no LM head, and EOS after each text."""
    model = random_pooling_model(variant)
    write_model(folder, model)
    name = type(model).__name__.removesuffix("Model")
    edit_json(folder / "config.json", architectures=[f"{name}ForCausalLM"])
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", pair="$A $B </s>", special_tokens=[("</s>", EOS)]
    )
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    pooling = pooling_module("lasttoken", model.config.hidden_size)
    return write_modules(folder, pooling, NORMALIZE, **model_options)


def write_decoder_reranker(folder, variant="qwen3", **changes):
    """As Qwen3-Reranker is stored: a causal LM, two tokens' logits, and a template for pairs."""
    write_model(folder, random_pooling_model(variant, transformers.AutoModelForCausalLM, **changes))
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    edit_json(folder / "tokenizer_config.json", pad_token="</s>")
    logits = {"method": "forward", "method_output_name": "logits"}
    transformer = {
        "transformer_task": "text-generation",
        "modality_config": {"text": logits, "message": logits | {"format": "flat"}},
        "module_output_name": "causal_logits",
    }
    score = "LogitScore", {"true_token_id": YES, "false_token_id": NO}
    return write_modules(folder, score, transformer=transformer, model_type="CrossEncoder")


def pool(llm, prompts, specs=None):
    """The engine's vectors for token ids, before any normalization or activation."""
    core = llm._core
    for index, prompt in enumerate(prompts):
        spec = specs[index] if specs else PoolingSpec()
        core.add_request(
            Request(request_id=index, prompt_token_ids=prompt, max_tokens=0, pooling=spec)
        )
    vectors = {}
    while core.has_work():
        vectors |= {update.request_id: update.pooled for update in core.step()}
    return np.stack([np.frombuffer(vectors[index], np.float32) for index in range(len(prompts))])
