"""`serve --check`: all that a start checks and plans, short of the weights and the port."""

from manyrail.config.engine import EngineSettings
from manyrail.discovery import discover
from manyrail.engine.sizing import Sizing, check_needs_no_weights, estimate
from manyrail.frontend.input_processor import InputProcessor
from manyrail.frontend.validation.parsers import check_parsers
from manyrail.models.unread_overrides import warn_of_unread_overrides
from manyrail.text.model_metadata import load_model_metadata, open_model


def check_start(settings: EngineSettings) -> Sizing:
    """Raises what a start would for these settings. Only configs and tokenizers are downloaded."""
    plugins = discover()
    check_parsers(settings, plugins)
    check_needs_no_weights(settings.model)
    source = open_model(settings)
    model_metadata = load_model_metadata(settings, source, plugins)
    warn_of_unread_overrides(settings, source, model_metadata.model_config, plugins)
    sizing = estimate(settings, source, model_metadata.model_config, plugins)
    # It checks the sampling defaults as it is made.
    InputProcessor(settings, model_metadata, plugins, sizing.info.max_model_len)
    return sizing
