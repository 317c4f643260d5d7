import pytest

from tests.lora.support import engine, write_adapter
from tests.support.compare import load_oracle


@pytest.fixture(scope="package")
def base(tiny):
    return load_oracle(tiny)


@pytest.fixture(scope="package")
def adapters(base, tmp_path_factory):
    """Three for the tiny model, of different ranks and on different layers. Do not change them."""
    folder = tmp_path_factory.mktemp("adapters")
    return [
        write_adapter(folder / "all", base, 0),
        write_adapter(
            folder / "usual", base, 1, r=16, target_modules=["q_proj", "v_proj"], spread=0.2
        ),
        write_adapter(folder / "odd", base, 2, r=3, target_modules=["up_proj", "o_proj"]),
    ]


@pytest.fixture(scope="package")
def adapted(tiny):
    with engine(tiny) as llm:
        yield llm
