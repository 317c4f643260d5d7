"""An adapter whose start changed the base weights runs once peft has converted it."""

import copy

import peft
import pytest
import torch
from peft.tuners.lora import astra, config, corda, loraga

from manyrail import LoRARequest, RequestError
from tests.lora.support import assert_matches_peft, run_each
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.compare import TOLERANCE, difference

OPTIONS = {
    "corda": {"corda_config": config.CordaConfig()},
    "astra": {"astra_config": config.AstraConfig()},
    "lora_ga": {"lora_ga_config": config.LoraGAConfig()},
    "pissa": {},
    "olora": {},
}


def started(base, start):
    options = peft.LoraConfig(
        r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=start, **OPTIONS[start]
    )
    model = copy.deepcopy(base).requires_grad_(True)
    ids = torch.randint(VOCAB_SIZE, (1, 200), generator=torch.Generator().manual_seed(0))
    if start == "corda":
        corda.preprocess_corda(model, options, lambda: model(ids))
    elif start == "astra":
        astra.preprocess_astra(model, options, lambda: model(ids))
    elif start == "lora_ga":
        loraga.preprocess_loraga(model, options, lambda: model(ids, labels=ids).loss.backward())
    return peft.get_peft_model(model, options).eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", OPTIONS)
def test_only_the_converted_adapter_runs(base, adapted, tmp_path, start):
    def save(name, **options):
        model.save_pretrained(tmp_path / name, save_embedding_layers=False, **options)
        return LoRARequest(name, 1, str(tmp_path / name))

    model = started(base, start)
    initial = save("initial")
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    unconverted = save("unconverted")
    converted = save("converted", path_initial_model_for_weight_conversion=initial.lora_path)

    results = run_each(adapted, [converted])
    assert_matches_peft(base, [converted], results)
    assert difference(model, results[0])[0] < TOLERANCE  # the model as it was trained
    with pytest.raises(RequestError, match=f"init_lora_weights='{start}' is not supported"):
        run_each(adapted, [unconverted])
