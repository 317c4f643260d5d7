"""Describes five pictures with Manyrail and with transformers, and compares text and time.

Both are timed from the file to the last token. The pictures are the samples that come with
scikit-learn and matplotlib.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image

from benchmarks.rounds import describe_ratio
from manyrail import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PICTURES = (
    files("sklearn") / "datasets/images/china.jpg",
    files("sklearn") / "datasets/images/flower.jpg",
    files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg",
    files("matplotlib") / "mpl-data/sample_data/logo2.png",
    files("matplotlib") / "mpl-data/sample_data/Minduka_Present_Blue_Pack.png",
)
_QUESTION = "Describe this picture in detail."
_SECOND_QUESTION = "Which colours does it have?"


class Answer(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    seconds: float
    seconds_to_first_token: float = 0.0


def _conversation(path: str, question: str) -> list[dict[str, Any]]:
    content = [{"type": "image", "image": Image.open(path)}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


def _ask_manyrail(llm: LLM, max_tokens: int, path: str, question: str = _QUESTION) -> Answer:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=0)
    start = time.monotonic()
    (output,) = llm.chat(_conversation(path, question), params, use_tqdm=False)
    seconds = time.monotonic() - start
    completion = output.outputs[0]
    assert completion.logprobs and output.metrics.first_token_time
    by_position = zip(completion.token_ids, completion.logprobs, strict=True)
    logprobs = [choices[token_id].logprob for token_id, choices in by_position]
    return Answer(completion.token_ids, logprobs, seconds, output.metrics.first_token_time - start)


@torch.inference_mode()
def _ask_transformers(model: Any, processor: Any, max_tokens: int, path: str) -> Answer:
    start = time.monotonic()
    inputs = processor.apply_chat_template(
        _conversation(path, _QUESTION),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    output = model.generate(
        **inputs.to(model.dtype),
        max_new_tokens=max_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    seconds = time.monotonic() - start
    token_ids = output.sequences[0, inputs.input_ids.shape[1] :].tolist()
    logprobs = torch.cat(output.logits).log_softmax(-1).amax(-1).tolist()
    return Answer(token_ids, logprobs, seconds)


def _describe_agreement(ours: Answer, theirs: Answer) -> str:
    errors = []
    for index, (token_id, other) in enumerate(zip(ours.token_ids, theirs.token_ids, strict=False)):
        if token_id != other:
            break
        errors.append(abs(ours.logprobs[index] - theirs.logprobs[index]))
    num_equal = f"{len(errors)} of {len(theirs.token_ids)} tokens equal"
    return f"{num_equal}, logprobs at most {max(errors, default=0):.1e} apart"


def _compare(llm: LLM, ask_peer: Callable[[str], Answer], max_tokens: int) -> None:
    rounds = []
    for path in map(str, _PICTURES):
        theirs = ask_peer(path)
        llm.reset_prefix_cache()
        ours = _ask_manyrail(llm, max_tokens, path)
        second = _ask_manyrail(llm, 1, path, _SECOND_QUESTION)
        rounds.append((theirs.seconds, ours.seconds, ours.seconds_to_first_token, second.seconds))
        print(
            f"{path.rpartition('/')[2]}: {_describe_agreement(ours, theirs)}; "
            f"{ours.seconds:.1f} s against {theirs.seconds:.1f} s; first token after "
            f"{ours.seconds_to_first_token:.2f} s, and {second.seconds:.2f} s the second time",
            flush=True,
        )
    peer_seconds, seconds, first_seconds, second_seconds = zip(*rounds, strict=True)
    print(f"Manyrail is {describe_ratio(peer_seconds, seconds)} as fast")
    print(f"A second question starts {describe_ratio(first_seconds, second_seconds)} sooner")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32", help="for both; auto is the checkpoint's")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()

    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=args.dtype)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    ask_peer = partial(_ask_transformers, model, processor)
    with LLM(MODEL, dtype=args.dtype, platform="cpu") as llm:
        smallest = str(_PICTURES[3])  # to warm both up
        ask_peer(2, smallest)
        _ask_manyrail(llm, 2, smallest)
        _compare(llm, partial(ask_peer, args.max_tokens), args.max_tokens)


if __name__ == "__main__":
    main()
