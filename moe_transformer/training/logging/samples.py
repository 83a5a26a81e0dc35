"""A few outputs of a model in training, for people to look at."""

import itertools
from typing import Any

from moe_transformer.data import Dataset
from moe_transformer.data.packing import NOTHING
from moe_transformer.decoding.framing import Frame
from moe_transformer.decoding.options import Options
from moe_transformer.decoding.outputs import outputs
from moe_transformer.runs import Run

COUNT = 4


def samples(run: Run, part: Dataset) -> list[tuple[Any, Any]]:
    """Inputs from the validation split, or None where the task has none, with their outputs."""
    frame, inputs = Frame(run, part.tasks[0]), [NOTHING] * COUNT
    if frame.task.inputs:
        pairs = part.pairs("validation", run.config.train.seq_len)
        inputs = [given for given, _ in itertools.islice(pairs, COUNT)]
    prompts = [frame.rows.piece(given)._replace(targets=NOTHING) for given in inputs]
    found = outputs(frame, prompts, Options())
    return [
        (frame.input_value(given), frame.value(ids))
        for given, ids in zip(inputs, found, strict=True)
    ]
