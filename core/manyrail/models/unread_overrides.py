"""Warns of the keys of `hf_overrides` that the model's code never reads."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from manyrail import sdk
from manyrail.checkpoints.generation_config import eos_token_ids
from manyrail.checkpoints.model_config import ModelConfig
from manyrail.checkpoints.source import ModelSource
from manyrail.config.engine import EngineSettings
from manyrail.discovery import Plugins
from manyrail.models.registry import read_model_config
from manyrail.models.transformers.model import BackendModelConfig

logger = logging.getLogger(__name__)


class _Probe:
    """Takes the place of a value, and fails on any use."""

    def _fail(self, *_: object) -> NoReturn:
        raise LookupError

    __bool__ = __eq__ = __hash__ = __repr__ = _fail


def warn_of_unread_overrides(
    settings: EngineSettings, source: ModelSource, model: ModelConfig, plugins: Plugins
) -> None:
    """A key is unread if one of our own families takes any value for it."""
    if isinstance(model, BackendModelConfig):  # whose code may read a key at any step
        return
    unread = []
    for name, overrides in _with_one_probe(source.config_overrides):
        with suppress(Exception):  # the probe's own error, or what its reader made of that
            _read_everything(settings, replace(source, config_overrides=overrides), plugins)
            unread.append(name)
    if unread:
        logger.warning("hf_overrides sets %s, which this model never reads", ", ".join(unread))


def _with_one_probe(overrides: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the name of each innermost value, and the overrides with a probe in its place."""
    for key, value in overrides.items():
        if isinstance(value, dict) and value:
            for name, probed in _with_one_probe(value):
                yield f"{key}.{name}", {**overrides, key: probed}
        else:
            yield key, {**overrides, key: _Probe()}


def _read_everything(settings: EngineSettings, source: ModelSource, plugins: Plugins) -> None:
    model = read_model_config(source, plugins, "manyrail", runner=settings.runner)
    eos_token_ids(source)
    if model.has_tower:
        with suppress(sdk.Unsupported):
            model.new_tower({})
    if settings.num_mtp_drafts and isinstance(network := model.new_model(), sdk.Model):
        network.new_mtp_head()
