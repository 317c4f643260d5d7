"""Makes an embedder or a classifier of a family's model, as the checkpoint's files say."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.pooling_config import PoolingConfig, PoolingMode, ScoreActivation
from manyrail.checkpoints.sentence_modules import (
    DenseModule,
    LogitScoreModule,
    SentenceModules,
    read_score_activation,
    read_sentence_modules,
)
from manyrail.checkpoints.source import MODULES_FILE, ModelFileError, ModelSource
from manyrail.layers.decoder import Decoder
from manyrail.layers.encoder import Encoder
from manyrail.layers.norm import Norm, NormConfig
from manyrail.layers.pooling_head import Dense, LogitScore, SequentialHead, Truncate
from manyrail.sdk.errors import CheckpointError

logger = logging.getLogger(__name__)

_LANGUAGE_MODEL = re.compile(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$")
_CLASSIFIER = "ForSequenceClassification"
_MAX_LABELS = 1 << 20  # so that a damaged config cannot make a huge list
_LAYER_NORM_EPS = 1e-5  # torch's default


class _Head(NamedTuple):
    """The pooling, and the layers after it by path."""

    modes: tuple[PoolingMode, ...]
    layers: dict[str, sdk.Module]
    output_size: int


def is_language_model(values: Mapping[str, Any]) -> bool:
    """Whether a config's `architectures` name a class that generates."""
    names = values.get("architectures")
    return isinstance(names, list) and any(_LANGUAGE_MODEL.search(str(name)) for name in names)


def pooling_architectures(family: type[sdk.Model]) -> list[str]:
    """transformers' names for a decoder family without its LM head, and with a classifier's."""
    stems = [_LANGUAGE_MODEL.sub("", name) for name in family.architectures]
    suffixes = ("Model", "TextModel", _CLASSIFIER, f"Text{_CLASSIFIER}")
    return [stem + suffix for stem in stems for suffix in suffixes]


def with_pooling(model: ModelConfig, source: ModelSource, values: dict[str, Any]) -> ModelConfig:
    """`values` are those of `config.json`."""
    config = ConfigReader(values)
    saved = read_sentence_modules(source)
    modules = saved or _default_modules(model, config)
    if saved is None and source.hub_failure and model.is_encoder and modules.modes:
        logger.warning(
            "The cached copy of %s has no %s, so it pools the mean; the hub's may pool otherwise",
            source.repo_id,
            MODULES_FILE,
        )
    if saved or not is_language_model(values):  # a plain language model is its family's
        _check_no_own_code(config, modules)
    _check_attention(model, config)
    head = _new_head(model, source, config, modules)
    pooling = PoolingConfig(
        task="embed",
        modes=head.modes,
        new_head=lambda: SequentialHead(_new_head(model, source, config, modules).layers),
        output_size=head.output_size,
        head_folders=tuple(layer.folder for layer in modules.layers),
        normalize=modules.normalize,
        lowercase=modules.lowercase,
        prompts=modules.prompts,
        default_prompt_name=modules.default_prompt_name,
        pools_prompt=modules.pools_prompt,
        needs_pair_template=modules.needs_pair_template,
    )
    if modules.gives_scores:
        pooling = _as_classifier(pooling, model, config, modules)

    max_len = modules.max_seq_length or _tokenizer_max_length(source) or model.default_max_model_len
    max_len = min(max_len, model.default_max_model_len)
    return replace(model, pooling=pooling, default_max_model_len=max_len, has_tower=False)


def _default_modules(model: ModelConfig, config: ConfigReader) -> SentenceModules:
    """For a checkpoint without the files: as sentence-transformers for an encoder, else as vLLM."""
    if any(name.endswith(_CLASSIFIER) for name in config.get("architectures", [])):
        return SentenceModules()
    if model.is_encoder:
        return SentenceModules(modes=("mean",))
    return SentenceModules(modes=("last",), normalize=True)


def _check_no_own_code(config: ConfigReader, modules: SentenceModules) -> None:
    """Such code may lift the causal mask or pool otherwise, with the very same weights."""
    auto_classes = ["AutoModel"]
    if modules.has_classifier_head:
        auto_classes.append(f"AutoModel{_CLASSIFIER}")
    if any(map(config.section("auto_map").get, auto_classes)):
        raise CheckpointError("auto_map names the model's own code, which pooling does not run")


def _check_attention(model: ModelConfig, config: ConfigReader) -> None:
    """Embedders are often made of decoders by lifting the causal mask."""
    if model.is_encoder:
        return
    for each in (config, ConfigReader(dict(model.translation.config))):
        if not each.flag("is_causal", True):
            raise CheckpointError("is_causal is false, but a decoder must be causal")


def _new_head(
    model: ModelConfig, source: ModelSource, config: ConfigReader, modules: SentenceModules
) -> _Head:
    if modules.logit_score:
        with source.naming(f"{modules.logit_score.folder}/config.json"):
            return _logit_score_head(model, modules.logit_score)
    if modules.modes:
        return _sentence_head(model, source, modules)
    return _classifier_head(model, len(_read_labels(config)))


def _sentence_head(model: ModelConfig, source: ModelSource, modules: SentenceModules) -> _Head:
    if not model.is_encoder and modules.modes != ("last",):
        raise ModelFileError(
            f"{source.path_of(MODULES_FILE)}: its Pooling takes the {' and '.join(modules.modes)}, "
            "but a decoder supports only the pooling_mode lasttoken"
        )
    size = model.hidden_size * len(modules.modes)
    layers: dict[str, sdk.Module] = {}
    for module in modules.layers:
        if module.input_size != size:
            key = "in_features" if isinstance(module, DenseModule) else "dimension"
            raise ModelFileError(
                f"{source.path_of(f'{module.folder}/config.json')}: {key} is {module.input_size}, "
                f"but the module before gives {size}"
            )
        if isinstance(module, DenseModule):
            dense = Dense(size, module.output_size, module.bias, module.activation)
            layers[f"{module.folder}/linear"] = dense
            size = module.output_size
        else:
            layers[f"{module.folder}/norm"] = Norm(NormConfig(size, _LAYER_NORM_EPS, "layer"))
    if modules.truncate_dim and not modules.gives_scores:
        size = min(size, modules.truncate_dim)
        layers["truncate"] = Truncate(size)
    return _Head(modules.modes, layers, size)


def _classifier_head(model: ModelConfig, num_labels: int) -> _Head:
    network = model.new_model()
    if isinstance(network, Encoder):
        layers = network.classifier_layers(num_labels)
        return _Head((network.classifier_pooling,), layers, num_labels)
    return _Head(("last",), {"score": Dense(model.hidden_size, num_labels, bias=False)}, num_labels)


def _logit_score_head(model: ModelConfig, module: LogitScoreModule) -> _Head:
    network = model.new_model()
    if (
        not isinstance(network, Decoder)
        or type(network).compute_logits is not Decoder.compute_logits
        or network.logit_soft_cap is not None
    ):
        raise CheckpointError("a LogitScore needs a decoder whose logits are not capped or scaled")
    for key in ("true_token_id", "false_token_id"):
        if (getattr(module, key) or 0) >= model.vocab_size:
            raise CheckpointError(f"{key} must be below the vocabulary's {model.vocab_size}")
    score = LogitScore(network, module.true_token_id, module.false_token_id)
    return _Head(("last",), {"lm_head": score}, output_size=1)


def _as_classifier(
    pooling: PoolingConfig, model: ModelConfig, config: ConfigReader, modules: SentenceModules
) -> PoolingConfig:
    has_own_head = modules.has_classifier_head
    labels = _read_labels(config) if has_own_head else _numbered_labels(pooling.output_size)
    pad_token_id = None
    if has_own_head and not model.is_encoder:
        pad_token_id = model.translation.config.get("pad_token_id")
    return replace(
        pooling,
        task="classify",
        labels=labels,
        activation=_score_activation(config, modules.activation, len(labels)),
        pad_token_id=pad_token_id,
    )


def _read_labels(config: ConfigReader) -> tuple[str, ...]:
    by_id = config.section("id2label").values
    if not by_id:
        return _numbered_labels(config.size("num_labels", 2, at_most=_MAX_LABELS))
    ids = [str(index) for index in range(len(by_id))]
    if by_id.keys() != set(ids):
        raise CheckpointError(f"id2label must have the keys 0 to {len(by_id) - 1}")
    return tuple(str(by_id[each]) for each in ids)


def _numbered_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def _score_activation(
    config: ConfigReader, declared: ScoreActivation | None, num_labels: int
) -> ScoreActivation:
    declared = (
        declared
        or read_score_activation(config.section("sentence_transformers"), "activation_fn")
        or read_score_activation(config, "sbert_ce_default_activation_function")
    )
    if num_labels == 1:
        return declared or "sigmoid"
    # With several labels, "identity" is only what sentence-transformers saves by default.
    problem_type = config.get("problem_type")
    if declared == "sigmoid" or problem_type == "multi_label_classification":
        return "sigmoid"
    return "identity" if problem_type == "regression" else "softmax"


def _tokenizer_max_length(source: ModelSource) -> int | None:
    config = ConfigReader(source.read_json("tokenizer_config.json") or {})
    with source.naming("tokenizer_config.json"):
        return config.size_or_none("model_max_length")
