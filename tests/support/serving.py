"""The server's request handling without an engine, so that a test can dictate the tokens."""

from types import SimpleNamespace

from manyrail.discovery import discover
from manyrail.frontend.input_processor import InputProcessor
from manyrail.sdk.scheduling import RequestUpdate
from manyrail.server.context import RequestContext
from manyrail.server.generation import GenerationProcessor
from manyrail.server.served_models import ServedModels
from manyrail.server.settings import read_settings
from manyrail.text.model_metadata import load_model_metadata, open_model


def frontend_for(model, max_model_len=1024, **given):
    """Returns `client`, `settings` and `processor`: what an API is built from."""
    server_settings, settings = read_settings({"model": str(model)} | given)
    plugins = discover()
    model_metadata = load_model_metadata(settings, open_model(settings), plugins)
    client = SimpleNamespace(
        settings=settings,
        model_metadata=model_metadata,
        plugins=plugins,
        input_processor=InputProcessor(settings, model_metadata, plugins, max_model_len),
        info=SimpleNamespace(max_num_seqs=8, max_model_len=max_model_len),
    )
    models = ServedModels(client, server_settings)
    processor = GenerationProcessor(client, server_settings, models)
    return SimpleNamespace(client=client, settings=server_settings, processor=processor)


def process(parse, body, context=None):
    """Runs a request without images through a route's parser, and returns its builder."""
    return parse(body, context or RequestContext()).process(())


def dictate(frontend, builder, text, rng=None):
    """Makes `text` the reply, which stops if it ends with EOS. Yields after each engine update.

    There is one update or, with `rng`, one for each run of a random length.
    """
    (state,) = builder.request_states
    tokenizer = frontend.client.model_metadata.tokenizer
    token_ids = tokenizer.encode(text, False)
    is_stopped = token_ids[-1] in frontend.client.model_metadata.eos_token_ids
    while not state.output.finished:
        count = rng.randint(1, 9) if rng else len(token_ids)
        step, token_ids = token_ids[:count], token_ids[count:]
        ending = None if token_ids else "stop" if is_stopped else "length"
        state.apply(RequestUpdate(state.request_ids[0], token_ids=step, finish_reason=ending))
        yield
