"""Finds the transformers class and config of a checkpoint."""

import json
import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from manyrail import sdk
from manyrail.checkpoints.source import ModelSource
from manyrail.models.transformers.runtime.errors import refuse_on_error

# Naming these also keeps a config.json from choosing a kernel on the hub, which is remote code.
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
# While transformers builds a model it changes torch's default dtype, which all threads share.
_BUILD_LOCK = threading.Lock()
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


class Architecture(NamedTuple):
    """A class with an LM head, and the config that it takes."""

    model_class: Any
    config: Any

    def instantiate(self, dtype: torch.dtype) -> Any:
        """Makes the model with random weights, on torch's default device."""
        with _BUILD_LOCK:
            return self.model_class._from_config(self.config, dtype=dtype, **_EAGER).eval()

    def load(self, folder: Path, dtype: torch.dtype | None) -> tuple[Any, dict[str, Any]]:
        """Returns the model, and a report on the tensors that did not fit it."""
        with _BUILD_LOCK:
            model, report = self.model_class.from_pretrained(
                str(folder),
                config=self.config,
                dtype=dtype or "auto",
                use_kernels=False,  # which would come from the hub
                generation_config=transformers.GenerationConfig(),  # the engine reads its own
                local_files_only=True,
                ignore_mismatched_sizes=True,  # the report names them, and its own error does not
                output_loading_info=True,
                **_EAGER,
            )
        return model, report

    def lacks_attention_interface(self) -> bool:
        """Tells without building the model, which for some fetches a kernel from the hub.

        transformers searches a class's file for an idiom, which remote code need not follow. The
        file of a multimodal class may hold only its towers, so the text model's is searched.
        """
        if not self.model_class.__module__.startswith("transformers."):
            return False
        config_class = type(self.config.get_text_config())
        text_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
        return text_class is not None and not text_class._can_set_attn_implementation()


def find_architecture(source: ModelSource, trust_remote_code: bool) -> Architecture:
    values = source.read_json("config.json") or {}
    if values.get("is_encoder_decoder"):
        raise sdk.Unsupported("it has an encoder")
    if values.get("transformers_weights"):
        raise sdk.Unsupported("it names its own file of weights, in transformers_weights")

    remote_class = _remote_class(values)
    if remote_class and trust_remote_code:
        with refuse_on_error("its own code cannot be loaded"):
            architecture = _remote(source, values, remote_class)
    else:
        with refuse_on_error("transformers cannot read its config"):
            architecture = _built_in(source, values, has_remote_code=bool(remote_class))

    config = architecture.config
    for each in (config, config.get_text_config()):
        each.return_dict = True
        for name in _EXTRA_OUTPUTS:
            if getattr(each, name, False):
                setattr(each, name, False)
    return architecture


def overrides_built_in_code(source: ModelSource) -> bool:
    """Whether a checkpoint brings its own code for a model type that transformers has too."""
    values = source.read_json("config.json") or {}
    is_built_in = str(values.get("model_type")) in transformers.CONFIG_MAPPING
    return is_built_in and bool(_remote_class(values))


def _remote_class(values: dict[str, Any]) -> str | None:
    auto_map = values.get("auto_map") or {}
    if not isinstance(auto_map, dict):
        raise sdk.Unsupported(f"auto_map must be an object, not {auto_map!r}")
    return auto_map.get("AutoModelForCausalLM")


def _is_saved_from(model_class: type, values: dict[str, Any]) -> bool:
    """A classifier, or a variant under its own name, might load and then give wrong answers."""
    names = values.get("architectures")
    return not names or model_class.__name__ in names


def _parse_config(config_class: Any, source: ModelSource, values: dict[str, Any]) -> Any:
    """Parses `values` as the checkpoint's file, so that what follows from an override changes."""
    with TemporaryDirectory(prefix="manyrail-config-") as folder:
        Path(folder, "config.json").write_text(json.dumps(values))
        config = config_class.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = source.folder
    return config


def _remote(source: ModelSource, values: dict[str, Any], class_reference: str) -> Architecture:
    # Only remote code itself knows which files it needs, so it may download them.
    location: str | Path = source.repo_id or source.folder
    commit = source.folder.name if source.repo_id else None
    options = {"revision": commit, **source.access.keywords}
    config = transformers.AutoConfig.from_pretrained(
        str(location), trust_remote_code=True, **options
    )
    if source.config_overrides:
        config = _parse_config(type(config), source, values)
    model_class = get_class_from_dynamic_module(class_reference, str(location), **options)
    if not _is_saved_from(model_class, values):
        raise sdk.Unsupported("its own code has no causal language model of that name")
    return Architecture(model_class, config)


def _built_in(source: ModelSource, values: dict[str, Any], has_remote_code: bool) -> Architecture:
    needs_trust = "it comes with its own code, which runs only with trust_remote_code"
    library = f"transformers {transformers.__version__}"
    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        raise sdk.Unsupported(needs_trust if has_remote_code else f"{library} does not know it")
    config = _parse_config(transformers.AutoConfig, source, values)

    mappings = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    classes: list[Any] = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    classes = [each for each in classes if _is_saved_from(each, values)]
    if not classes:
        no_class = f"{library} has no causal language model of that name"
        raise sdk.Unsupported(needs_trust if has_remote_code else no_class)

    model_class = classes[0]
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    return Architecture(model_class, config)
