"""`EngineArgs`, and the parser that scripts build with it."""

import dataclasses
import pickle

import pytest

from manyrail import LLM, EngineArgs, SettingsError
from manyrail.config.engine import EngineSettings
from manyrail.config.engine_args import settings_from_keywords
from manyrail.utils.argparse_utils import FlexibleArgumentParser


def parse(command_line):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="m")
    assert "--max-model-len" in parser.format_help()
    return parser.parse_args(command_line.split())


def test_the_defaults_are_the_engines():
    expected = EngineSettings(model="m")
    assert settings_from_keywords(dataclasses.asdict(EngineArgs("m"))) == expected
    assert settings_from_keywords(vars(parse(""))) == expected


def test_flags_become_typed_values():
    args = parse(
        "--max_num_seqs=1k -tp 2 --no-enable-prefix-caching --dtype half --max-model-len auto "
        '--tokenizer=a_b --speculative-config {"method":"ngram","num_speculative_tokens":2}'
    )
    assert (args.max_num_seqs, args.tensor_parallel_size, args.tokenizer) == (1000, 2, "a_b")
    assert args.speculative_config["method"] == "ngram"
    args.the_scripts_own = 1
    settings = settings_from_keywords(vars(EngineArgs.from_cli_args(args)))
    assert (settings.dtype, settings.max_model_len) == ("float16", None)
    assert not settings.enable_prefix_caching


def test_vllms_other_flags_reach_the_engine():
    args = parse("--swap-space 4 --disable-log-stats --task embed")
    for keywords in (vars(args), dataclasses.asdict(EngineArgs.from_cli_args(args))):
        assert settings_from_keywords(keywords) == EngineSettings(model="m", runner="pooling")
    with pytest.raises(SettingsError, match=r"enable.prompt.embeds"):
        LLM(**vars(parse("--enable-prompt-embeds")))


def test_a_file_wins_over_defaults_and_loses_to_what_is_given(tmp_path):
    path = tmp_path / "engine.yaml"
    path.write_text("max-num-seqs: 3\nmax-n: 4\nenable-prefix-caching: false\n")
    for args in (parse(f"--max-n 5 --config {path}"), EngineArgs("m", max_n=5, config=path)):
        settings = settings_from_keywords(vars(args))
        assert (settings.max_num_seqs, settings.max_n) == (3, 5)
        assert not settings.enable_prefix_caching


def test_no_keyword_is_lost_on_the_way_to_the_engine():
    args = EngineArgs(model="m", no_such_keyword=1)
    assert args.no_such_keyword == 1
    for copied in (dataclasses.replace(args, seed=1), pickle.loads(pickle.dumps(args))):
        with pytest.raises(SettingsError, match=r"no.such.keyword"):
            LLM(**dataclasses.asdict(copied))


def test_an_engine_starts_from_edited_arguments(tiny):
    args = EngineArgs(model=tiny)
    args.max_model_len = 32
    with LLM.from_engine_args(args) as llm:
        assert llm._core.info.max_model_len == 32
