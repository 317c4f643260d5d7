"""Reads the files in which sentence-transformers says what follows a model. Imports no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeVar

from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.checkpoints.pooling_config import PoolingMode, ScoreActivation
from manyrail.checkpoints.source import (
    MODULES_FILE,
    SENTENCE_CONFIG_FILE,
    TRANSFORMER_CONFIG_FILES,
    ModelSource,
    is_inside_folder,
)
from manyrail.sdk import ActivationKind
from manyrail.sdk.errors import CheckpointError

DenseActivation = ActivationKind | Literal["tanh"] | None
_Choice = TypeVar("_Choice")

_POOLING_MODES: dict[str, PoolingMode] = {
    "cls": "cls",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len",
    "lasttoken": "last",
}
# Older files have a flag for each mode. Their vectors are concatenated in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS: dict[str, DenseActivation] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
_SCORE_ACTIVATIONS: dict[str, ScoreActivation] = {"Identity": "identity", "Sigmoid": "sigmoid"}

# The Transformer module's options that change its inputs or its model.
_UNSUPPORTED_OPTIONS = (
    "processing_kwargs",
    "query_length",
    "document_length",
    "query_expansion",
    "tokenizer_name_or_path",
)
_LOADING_OPTIONS = (
    "model_args",
    "model_kwargs",
    "config_args",
    "config_kwargs",
    "tokenizer_args",
    "processor_kwargs",
)
_HARMLESS_ARGUMENTS = {
    "add_pooling_layer",
    "attn_implementation",
    "dtype",
    "torch_dtype",
    "padding_side",
    "trust_remote_code",
}

_EMBEDDING = "sentence_embedding"
_SCORES = "scores"
_SUPPORTED_ORDER = (
    "a Transformer may be followed by a LogitScore, or by a Pooling, "
    "any Dense and LayerNorm modules, and a Normalize"
)


class DenseModule(NamedTuple):
    folder: str
    input_size: int
    output_size: int
    bias: bool
    activation: DenseActivation
    gives_scores: bool


class LayerNormModule(NamedTuple):
    folder: str
    input_size: int


class LogitScoreModule(NamedTuple):
    """Scores by a language model's logit for one token, less that for another."""

    folder: str
    true_token_id: int
    false_token_id: int | None


@dataclass(frozen=True, kw_only=True)
class SentenceModules:
    """What the files say. The fields that `PoolingConfig` has too mean the same there."""

    modes: tuple[PoolingMode, ...] = ()
    pools_prompt: bool = True
    layers: tuple[DenseModule | LayerNormModule, ...] = ()
    normalize: bool = False
    logit_score: LogitScoreModule | None = None

    max_seq_length: int | None = None
    lowercase: bool = False
    needs_pair_template: bool = False

    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation: ScoreActivation | None = None

    @property
    def has_classifier_head(self) -> bool:
        return not self.modes and not self.logit_score

    @property
    def gives_scores(self) -> bool:
        """Whether it is a cross-encoder, and not an embedder."""
        last = self.layers[-1] if self.layers else None
        return not self.modes or (isinstance(last, DenseModule) and last.gives_scores)


class _Entry(NamedTuple):
    kind: str
    folder: str


def has_sentence_modules(source: ModelSource) -> bool:
    return source.gguf is None and (source.folder / MODULES_FILE).is_file()


def read_sentence_modules(source: ModelSource) -> SentenceModules | None:
    """Returns None for a model that sentence-transformers did not save."""
    entries = _list_modules(source)
    if entries is None:
        return None
    modules = _read_following_modules(source, entries)
    return _with_model_options(source, _with_transformer_options(source, modules))


def sentence_file_names(source: ModelSource) -> list[str]:
    """The files in a local folder that `read_sentence_modules` and the modules' weights use."""
    names = [MODULES_FILE, SENTENCE_CONFIG_FILE, *TRANSFORMER_CONFIG_FILES]
    for entry in (_list_modules(source) or [])[1:]:
        in_folder = ("config.json", "model.safetensors", "pytorch_model.bin")
        names += [f"{entry.folder}/{name}" for name in in_folder]
    return [name for name in names if (source.folder / name).is_file()]


def read_score_activation(config: ConfigReader, key: str) -> ScoreActivation | None:
    """Reads the class of a cross-encoder's activation, which may be absent."""
    return None if config.get(key) is None else _torch_class(config, key, _SCORE_ACTIVATIONS)


def _list_modules(source: ModelSource) -> list[_Entry] | None:
    listed = source.read_json_list(MODULES_FILE)
    if listed is None:
        return None
    with source.naming(MODULES_FILE):
        return [_read_entry(ConfigReader(each, "each module")) for each in listed]


def _read_entry(module: ConfigReader) -> _Entry:
    class_path = module.get("type")
    if not isinstance(class_path, str) or not class_path.startswith("sentence_transformers."):
        raise CheckpointError(f"a module's type is {class_path!r}, which is not supported")
    folder = module.get("path")
    if not is_inside_folder(folder):
        raise CheckpointError(f"a module's path must be inside the model's folder, not {folder!r}")
    return _Entry(class_path.rpartition(".")[2], folder.rstrip("/"))


def _read_following_modules(source: ModelSource, entries: list[_Entry]) -> SentenceModules:
    with source.naming(MODULES_FILE):
        _check_order(entries)
    modules = SentenceModules()
    for kind, folder in entries[1:]:
        is_required = kind != "Normalize"  # which older releases gave no config
        with _reading(source, f"{folder}/config.json", is_required) as config:
            if kind == "Pooling":
                pools_prompt = config.flag("include_prompt", True)
                modules = replace(modules, modes=_read_modes(config), pools_prompt=pools_prompt)
            elif kind == "LogitScore":
                modules = replace(modules, logit_score=_read_logit_score(config, folder))
            elif kind == "Dense":
                modules = replace(modules, layers=(*modules.layers, _read_dense(config, folder)))
            elif kind == "LayerNorm":
                norm = LayerNormModule(folder, config.size("dimension"))
                modules = replace(modules, layers=(*modules.layers, norm))
            else:
                config.expect("module_input_name", _EMBEDDING)
                config.expect("module_output_name", _EMBEDDING)
                modules = replace(modules, normalize=not modules.gives_scores)
    return modules


def _check_order(entries: list[_Entry]) -> None:
    kinds = [entry.kind for entry in entries]
    match kinds:
        case ["Transformer"] | ["Transformer", "LogitScore"]:
            is_supported = True
        case ["Transformer", "Pooling", *layers, "Normalize"] | ["Transformer", "Pooling", *layers]:
            is_supported = set(layers) <= {"Dense", "LayerNorm"}
        case _:
            is_supported = False
    if not is_supported:
        raise CheckpointError(f"the modules {kinds} are not supported: {_SUPPORTED_ORDER}")
    if entries[0].folder not in ("", "."):
        raise CheckpointError(
            f"the Transformer's path is {entries[0].folder!r}, but only the model's own folder is "
            "supported; load the model with sentence-transformers, and save it again"
        )
    folders = [entry.folder for entry in entries]
    if len(set(folders)) < len(folders):
        raise CheckpointError(f"each module must have a path of its own, not {folders}")


def _read_modes(config: ConfigReader) -> tuple[PoolingMode, ...]:
    flagged = [name for key, name in _POOLING_FLAGS.items() if config.flag(key)]
    names = config.get("pooling_mode", flagged or "mean")
    if not isinstance(names, list) or not names:
        names = [names]
    for name in names:
        if not isinstance(name, str) or name not in _POOLING_MODES:
            raise CheckpointError(
                f"the pooling_mode {name!r} is not supported; "
                f"these are: {', '.join(_POOLING_MODES)}"
            )
    return tuple(_POOLING_MODES[name] for name in names)


def _read_dense(config: ConfigReader, folder: str) -> DenseModule:
    config.expect("use_residual", False)
    config.expect("module_input_name", _EMBEDDING)
    config.expect("module_output_name", _EMBEDDING, _SCORES)
    config = config.with_defaults(activation_function="torch.nn.Tanh")
    return DenseModule(
        folder,
        config.size("in_features"),
        config.size("out_features"),
        config.flag("bias", True),
        _torch_class(config, "activation_function", _DENSE_ACTIVATIONS),
        gives_scores=config.get("module_output_name") == _SCORES,
    )


def _read_logit_score(config: ConfigReader, folder: str) -> LogitScoreModule:
    config.expect("module_input_name", "causal_logits")
    has_false_token = config.get("false_token_id") is not None
    false_token_id = config.count("false_token_id") if has_false_token else None
    return LogitScoreModule(folder, config.count("true_token_id"), false_token_id)


def _with_transformer_options(source: ModelSource, modules: SentenceModules) -> SentenceModules:
    present = (name for name in TRANSFORMER_CONFIG_FILES if source.read_json(name))
    with _reading(source, next(present, TRANSFORMER_CONFIG_FILES[0])) as config:
        _check_task(config, modules)
        _check_no_other_options(config)
        uses_chat_template = config.section("modality_config").get("message") is not None
        if uses_chat_template and not modules.gives_scores:
            raise CheckpointError(
                "modality_config has 'message', but an embedder whose inputs go through a chat "
                "template is not supported"
            )
        return replace(
            modules,
            max_seq_length=config.size_or_none("max_seq_length"),
            lowercase=config.flag("do_lower_case"),
            needs_pair_template=uses_chat_template,
        )


def _check_task(config: ConfigReader, modules: SentenceModules) -> None:
    tasks = ["sequence-classification"]
    if modules.modes:
        tasks = ["feature-extraction"]
    elif modules.logit_score:
        tasks = ["text-generation", "any-to-any"]
    task = config.get("transformer_task", "feature-extraction")
    if task not in tasks:
        raise CheckpointError(
            f"transformer_task is {task!r}, but the modules in {MODULES_FILE} need {tasks[0]!r}"
        )


def _check_no_other_options(config: ConfigReader) -> None:
    for key in _UNSUPPORTED_OPTIONS:
        if config.get(key):
            raise CheckpointError(f"{key} is {config.get(key)!r}, which is not supported")
    for key in _LOADING_OPTIONS:
        if others := config.section(key).values.keys() - _HARMLESS_ARGUMENTS:
            raise CheckpointError(f"{key} has {', '.join(sorted(others))}, which is not supported")


def _with_model_options(source: ModelSource, modules: SentenceModules) -> SentenceModules:
    with _reading(source, SENTENCE_CONFIG_FILE) as config:
        config.expect("model_type", "SentenceTransformer", "CrossEncoder")
        prompts = {name: text or "" for name, text in config.section("prompts").values.items()}
        if not all(isinstance(text, str) for text in prompts.values()):
            raise CheckpointError(f"prompts must map names to text, not {prompts!r}")
        default_prompt_name = config.get("default_prompt_name")
        if default_prompt_name not in (None, *prompts):
            raise CheckpointError(f"default_prompt_name {default_prompt_name!r} is not in prompts")
        return replace(
            modules,
            prompts=prompts,
            default_prompt_name=default_prompt_name,
            truncate_dim=config.size_or_none("truncate_dim"),
            activation=read_score_activation(config, "activation_fn"),
        )


def _torch_class(config: ConfigReader, key: str, choices: Mapping[str, _Choice]) -> _Choice:
    """Reads the full name of one of torch's modules, such as `torch.nn.modules.activation.Tanh`."""
    package, _, name = str(config.get(key)).rpartition(".")
    if not package.startswith("torch.") or name not in choices:
        raise CheckpointError(
            f"{key} is {config.get(key)!r}, which is not supported; "
            f"these of torch.nn are: {', '.join(choices)}"
        )
    return choices[name]


@contextmanager
def _reading(source: ModelSource, name: str, is_required: bool = False) -> Iterator[ConfigReader]:
    values = source.read_json(name)
    if values is None and is_required:
        raise source.missing_file_error(f"{name}, which {MODULES_FILE} calls for")
    with source.naming(name):
        yield ConfigReader(values or {})
