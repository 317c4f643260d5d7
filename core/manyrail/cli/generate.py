"""`manyrail generate`: runs prompts through the offline engine."""

import dataclasses
import json
import os
import re
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

import manyrail
from manyrail.cli.flags import given_flags, offline_settings, with_engine_flags
from manyrail.sdk.errors import CheckpointError, RequestError, SettingsError
from manyrail.utils.encoding import decode_text

_PATH_OR_HUB_NAME = re.compile(r"(~|\.\.?)?/.*|\w[\w./:-]*", re.ASCII)


@with_engine_flags
def generate(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL] PROMPT",
            help="The model, unless --model or --config names it. `-` reads standard input.",
        ),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="TEXT", help="A name on the Hugging Face hub, or a folder.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's message.")] = False,
    max_tokens: Annotated[int, Option(help="The most tokens to generate for each.")] = 128,
    temperature: Annotated[float | None, Option(help="0 is greedy. Default: the model's.")] = None,
    top_p: Annotated[float | None, Option(help="Default: the model's.")] = None,
    top_k: Annotated[int | None, Option(help="Default: the model's.")] = None,
    stop: Annotated[list[str] | None, Option(help="End at this text; may be repeated.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print each result as a JSON line.")] = False,
    **flags: Any,
) -> None:
    """Complete some prompts, and print the results in order."""
    settings = offline_settings(given_flags(flags | {"model": model}))
    if not arguments:  # checked after the flags, as an unknown one may have taken them
        raise SettingsError("at least one prompt is needed")
    model_argument = None
    prompts = arguments
    if not model:
        config_has_model = bool(settings.get("model"))
        model_argument, prompts = _split_model_from_prompts(arguments, config_has_model)
    texts = [_read_standard_input() if prompt == "-" else prompt for prompt in prompts]
    sampling_flags = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "stop": stop}
    with _load_llm(model_argument, settings) as llm:
        params = llm.get_default_sampling_params()
        params = dataclasses.replace(params, max_tokens=max_tokens, **given_flags(sampling_flags))
        use_tqdm = sys.stderr.isatty()
        if chat:
            conversations = [[{"role": "user", "content": text}] for text in texts]
            results = llm.chat(conversations, params, use_tqdm=use_tqdm)
        else:
            results = llm.generate(texts, params, use_tqdm=use_tqdm)

    for number, result in enumerate(results, 1):
        if as_json:
            print(json.dumps(dataclasses.asdict(result)))
        else:
            if len(results) > 1:
                print(f"--- {number} of {len(results)} ---")
            print(result.outputs[0].text)
    if any(result.outputs[0].finish_reason == "error" for result in results):
        raise typer.Exit(1)


def _split_model_from_prompts(
    arguments: list[str], config_has_model: bool
) -> tuple[str | None, list[str]]:
    """The model that the arguments name, if any, and the prompts.

    A first argument that looks like a model wins over the model of the --config file.
    """
    first, *rest = arguments
    # Unlike Path.exists, os.path.exists does not raise for a long prompt.
    looks_like_model = _PATH_OR_HUB_NAME.fullmatch(first) or os.path.exists(first)  # noqa: PTH110
    if config_has_model and not (rest and looks_like_model):
        return None, arguments
    if not rest:
        raise SettingsError("a model and at least one prompt are needed")
    return first, rest


def _load_llm(model_argument: str | None, settings: dict[str, Any]) -> "manyrail.LLM":
    if model_argument is None:
        return manyrail.LLM(**settings)
    try:
        return manyrail.LLM(**settings | {"model": model_argument})
    except CheckpointError as error:
        if not settings.get("model"):
            raise
        advice = f"if {model_argument!r} is a prompt, add --model {settings['model']}"
        raise CheckpointError(f"{error}; {advice}") from None


def _read_standard_input() -> str:
    content = sys.stdin.buffer.read()
    try:
        return decode_text(content)
    except UnicodeDecodeError:
        raise RequestError("standard input is not UTF-8 or UTF-16 text", "prompt") from None
