"""Turns a request's `structured_outputs` into a grammar that is known to compile."""

from manyrail.engine.assets import ModelAssets
from manyrail.engine.params import SamplingParams
from manyrail.engine.settings import EngineSettings


class GrammarCheck:
    def __init__(self, settings: EngineSettings, assets: ModelAssets) -> None: ...

    def __call__(self, params: SamplingParams) -> str | None:
        """As `SamplingSpec.grammar`. `params` has passed `check_params`."""
        return None
