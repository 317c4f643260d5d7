"""What each kind of model can be asked for, and the error for asking something else."""

from collections.abc import Mapping
from typing import Literal

from manyrail.checkpoints.model_config import ModelConfig
from manyrail.sdk.errors import RequestError

Task = Literal["generate", "embed", "score", "classify"]

_METHODS: Mapping[Task, str] = {
    "generate": "generate() or chat()",
    "embed": "embed()",
    "score": "score()",
    "classify": "classify()",
}


def require_task(model: ModelConfig, task: Task, names: Mapping[Task, str] = _METHODS) -> None:
    """Refuses a task that the model lacks, pointing to the `names` of those that it has."""
    kind, tasks = _kind_and_tasks(model)
    if task not in tasks:
        alternatives = " or ".join(names[each] for each in tasks)
        raise RequestError(f"this is {kind}, which cannot {task}; use {alternatives}", "model")


def main_task(model: ModelConfig) -> Task:
    _, tasks = _kind_and_tasks(model)
    return tasks[0]


def _kind_and_tasks(model: ModelConfig) -> tuple[str, tuple[Task, ...]]:
    if model.pooling is None:
        return "a text generation model", ("generate",)
    if model.pooling.task == "embed":
        return "an embedding model", ("embed", "score")
    if model.pooling.output_size == 1:
        return "a reranker", ("score", "classify")
    return f"a classifier with {model.pooling.output_size} labels", ("classify",)
