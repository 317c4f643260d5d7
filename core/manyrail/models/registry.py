"""Finds the family that a checkpoint belongs to: a built-in one, or a plugin's.

The transformers backend is the last resort.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from manyrail import sdk
from manyrail.checkpoints.config_reader import ConfigReader
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.quantized.config import read_quantization_config, read_quantization_file
from manyrail.checkpoints.sentence_modules import has_sentence_modules, read_sentence_modules
from manyrail.checkpoints.source import MODULES_FILE, ModelSource
from manyrail.config.engine import ModelImpl, Runner
from manyrail.discovery import Plugins
from manyrail.models.bert import Bert
from manyrail.models.deepseek_v3 import DeepseekV3
from manyrail.models.deepseek_v4 import DeepseekV4
from manyrail.models.deepseek_v32 import DeepseekV32
from manyrail.models.distilbert import DistilBert
from manyrail.models.gemma2 import Gemma2
from manyrail.models.gemma3 import Gemma3
from manyrail.models.gemma4 import Gemma4
from manyrail.models.glm4_moe import Glm4Moe
from manyrail.models.glm5_next import Glm5Next
from manyrail.models.glm_moe_dsa import GlmMoeDsa
from manyrail.models.gpt2 import Gpt2
from manyrail.models.gpt_oss import GptOss
from manyrail.models.granite_hybrid import GraniteHybrid
from manyrail.models.lfm2 import Lfm2, Lfm2Moe
from manyrail.models.llama import Llama
from manyrail.models.mamba2 import Mamba2
from manyrail.models.mimo_v2 import MimoV2
from manyrail.models.minimax_m2 import MiniMaxM2
from manyrail.models.minimax_m3 import MiniMaxM3
from manyrail.models.ministral3 import Ministral3
from manyrail.models.mistral import Mistral
from manyrail.models.mixtral import Mixtral
from manyrail.models.modernbert import ModernBert
from manyrail.models.mpnet import Mpnet
from manyrail.models.muse_glimmer import MuseGlimmer
from manyrail.models.nemotron_h import NemotronH
from manyrail.models.phi3 import Phi3
from manyrail.models.pooling import is_language_model, pooling_architectures, with_pooling
from manyrail.models.qwen2 import Qwen2
from manyrail.models.qwen3 import Qwen3
from manyrail.models.qwen3_5 import Qwen35, Qwen35Moe
from manyrail.models.qwen3_moe import Qwen3Moe
from manyrail.models.qwen3_next import Qwen3Next
from manyrail.models.qwen3_vl import Qwen3Vl, Qwen3VlMoe
from manyrail.models.qwen4 import Qwen4, Qwen4Moe
from manyrail.models.roberta import Roberta
from manyrail.models.summary import summarize
from manyrail.models.transformers.model import BACKEND_NAME, read_backend_config
from manyrail.models.translation import by_plugin, onto_modules, without_towers
from manyrail.models.vision.registry import new_tower
from manyrail.sdk.errors import CheckpointError
from manyrail.sdk.model import Network

BUILT_IN_FAMILIES: tuple[type[sdk.Model], ...] = (
    DeepseekV3,
    DeepseekV32,
    DeepseekV4,
    Gemma2,
    Gemma3,
    Gemma4,
    Glm4Moe,
    Glm5Next,
    GlmMoeDsa,
    Gpt2,
    GptOss,
    GraniteHybrid,
    Lfm2,
    Lfm2Moe,
    Llama,
    Mamba2,
    MimoV2,
    MiniMaxM2,
    MiniMaxM3,
    Ministral3,
    Mistral,
    Mixtral,
    MuseGlimmer,
    NemotronH,
    Phi3,
    Qwen2,
    Qwen3,
    Qwen35,
    Qwen35Moe,
    Qwen3Moe,
    Qwen3Next,
    Qwen3Vl,
    Qwen3VlMoe,
    Qwen4,
    Qwen4Moe,
)
ENCODER_FAMILIES: tuple[type[Network], ...] = (Bert, DistilBert, ModernBert, Mpnet, Roberta)


class _Match(NamedTuple):
    family: type[Network]
    translation: sdk.Translation
    is_altered_by_plugin: bool = False
    has_lm_head: bool = True


class _NoFamilyError(CheckpointError):
    """No family and no plugin serves the checkpoint."""

    def __init__(self, found: str, model_type: str, plugins: Plugins) -> None:
        families = (*BUILT_IN_FAMILIES, *ENCODER_FAMILIES, *plugins.models)
        names = [name for family in families for name in family.architectures]
        supported = ", ".join(dict.fromkeys([*names, *plugins.architectures]))
        failed = "".join(
            f"; plugin {name} failed to load: {reason}" for name, reason in plugins.failures.items()
        )
        self.problem = f"{found} (model type {model_type!r}) is not supported"
        self.choices = f"these are: {supported}{failed}"
        super().__init__(f"{self.problem}; {self.choices}")


def read_model_config(
    source: ModelSource,
    plugins: Plugins,
    model_impl: ModelImpl = "auto",
    trust_remote_code: bool = False,
    runner: Runner = "auto",
) -> ModelConfig:
    """Reads a checkpoint's config. An unsupported model fails here, before its weights download."""
    values = source.read_json("config.json")
    if values is None:
        read_sentence_modules(source)  # whose error may say that it is in a subfolder
        raise source.missing_file_error("config.json")
    if runner == "auto" and has_sentence_modules(source):
        with _advising_to_generate(values):
            return read_model_config(source, plugins, model_impl, trust_remote_code, "pooling")
    with source.naming("config.json"):
        return _choose_impl(source, values, plugins, model_impl, trust_remote_code, runner)


@contextmanager
def _advising_to_generate(values: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        if not is_language_model(values):
            raise
        advice = f"Its {MODULES_FILE} makes it a pooling model, unless runner is generate"
        raise CheckpointError(f"{error}. {advice}") from None


def _choose_impl(
    source: ModelSource,
    values: dict[str, Any],
    plugins: Plugins,
    model_impl: ModelImpl,
    trust_remote_code: bool,
    runner: Runner,
) -> ModelConfig:
    no_family = None
    if model_impl != "transformers":
        try:
            return _describe_for_runner(source, values, _match(values, plugins), runner)
        except _NoFamilyError as error:
            if model_impl == "manyrail":
                raise
            no_family = error
    try:
        if runner == "pooling":
            raise sdk.Unsupported("it is a pooling model")
        return read_backend_config(source, values, trust_remote_code)
    except sdk.Unsupported as reason:
        refusal = f"{BACKEND_NAME} refuses it: {reason}"
        if no_family is None:
            raise CheckpointError(refusal) from None
        raise CheckpointError(
            f"{no_family.problem}, and {refusal}. Without the backend, {no_family.choices}"
        ) from None


def _describe_for_runner(
    source: ModelSource, values: dict[str, Any], match: _Match, runner: Runner
) -> ModelConfig:
    if runner == "generate" and not match.has_lm_head:
        raise CheckpointError("runner is generate, but this is not a causal language model")
    model = _describe(source, values, match)
    if runner == "pooling" or not match.has_lm_head:
        return with_pooling(model, source, values)
    return model


def _describe(source: ModelSource, values: dict[str, Any], match: _Match) -> ModelConfig:
    translation = onto_modules(match.translation, match.family)
    config = ConfigReader(dict(translation.config))
    model_type = str(config.get("model_type", values.get("model_type")))

    quantization = read_quantization_config(ConfigReader(values))
    quantization = quantization or read_quantization_config(config)
    quantization = quantization or read_quantization_file(source)
    if quantization and translation.convert:
        raise CheckpointError(
            "this architecture converts its tensors as they load, and cannot convert quantized "
            f"ones ({quantization.method})"
        )

    model = summarize(model_type, partial(match.family, config), translation, quantization)
    model = replace(
        model,
        new_tower=partial(new_tower, source, values, model.hidden_size),
        has_tower=values.get("vision_config") is not None,
    )
    if not match.is_altered_by_plugin:
        return model
    # An adapter is trained on the weights as they are stored.
    reason = "its plugin renames or converts its tensors"
    return replace(model, unsupported={**model.unsupported, "lora": reason})


def _match(values: dict[str, Any], plugins: Plugins) -> _Match:
    config = ConfigReader(values)
    model_type = str(config.get("model_type"))
    names = config.get("architectures", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"architectures must be a list of names, not {names!r}")

    families = (*BUILT_IN_FAMILIES, *plugins.models)
    family = _find(families, model_type, names)
    has_lm_head = True
    if family is None and plugins.architectures.keys().isdisjoint(names):
        if encoder := _find_encoder(config, model_type, names):
            return _Match(encoder, sdk.Translation(values), has_lm_head=False)
        family = _find(families, model_type, names, pooling_architectures)
        has_lm_head = False
    if family is not None and model_type in family.model_types:
        return _Match(family, sdk.Translation(values), has_lm_head=has_lm_head)
    if family is not None:
        # One multimodal class may wrap language models of several families.
        translation = without_towers(values)
        text_type = translation.config.get("model_type", model_type)
        family = _find(families, str(text_type))
        if family is not None:
            return _Match(family, translation, has_lm_head=has_lm_head)
        model_type = str(text_type)

    for name in names:
        if name in plugins.architectures:
            return _match_translated(name, by_plugin(name, plugins.architectures[name], values))
    raise _NoFamilyError(", ".join(names) or "this architecture", model_type, plugins)


def _match_translated(name: str, translation: sdk.Translation) -> _Match:
    model_type = str(translation.config.get("model_type"))
    family = _find(BUILT_IN_FAMILIES, model_type)
    if family is None or model_type not in family.model_types:
        known = ", ".join(each for family in BUILT_IN_FAMILIES for each in family.model_types)
        raise CheckpointError(
            f"the plugin for {name} gave the model_type {model_type!r}, which is not one of {known}"
        )
    return _Match(family, translation, bool(translation.rename or translation.convert))


def _find(
    families: Sequence[type[sdk.Model]],
    model_type: str,
    names: Sequence[str] = (),
    architectures_of: Callable[[type[sdk.Model]], Sequence[str]] = attrgetter("architectures"),
) -> type[sdk.Model] | None:
    """`names` are the config's `architectures`, which tell a language model from a classifier."""
    for family in families:
        has_type = model_type in (*family.model_types, *family.multimodal_types)
        if has_type and (not names or set(names).intersection(architectures_of(family))):
            return family
    return None


def _find_encoder(
    config: ConfigReader, model_type: str, names: Sequence[str]
) -> type[Network] | None:
    family = next((each for each in ENCODER_FAMILIES if model_type in each.model_types), None)
    if family is None or config.get("is_decoder") or is_language_model(config.values):
        return None
    if names and set(names).isdisjoint(family.architectures):
        raise CheckpointError(
            f"{', '.join(names)} is not supported, as an encoder can only embed or classify whole "
            f"sequences; these are: {', '.join(family.architectures)}"
        )
    return family
