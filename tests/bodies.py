"""A tiny problem for each kind of task, and a tiny set of each body that learns it."""

import numpy as np

import moe_transformer as moe
from moe_transformer.data import ExampleProblem, Image, Label, MixtureProblem
from moe_transformer.decoding import cached
from moe_transformer.decoding.sampling import Sampler
from tests.tiny import TINY

WORDS = ["ab", "ba", "abc", "cab", "c", "bcab"]
SIDES = {"left": np.s_[:, :2], "top": np.s_[:2]}


def picture(side):
    image = np.zeros((4, 4, 1), np.uint8)
    image[SIDES[side]] = 200
    return image


class Both(ExampleProblem):
    def splits(self):
        return ("train", "validation")


@moe.register.problem
class Shout(Both):
    metrics = ("exact_match", "bleu")

    def examples(self, split):
        return [(word, word.upper()) for word in WORDS]


class Lengths(Both):
    targets = Label()

    def examples(self, split):
        return [(word, "long" if len(word) > 2 else "short") for word in WORDS]


class Sides(Both):
    inputs, targets = Image(), Label()

    def examples(self, split):
        return [(picture(side), side) for side in SIDES]


@moe.register.problem
class Draw(Both):
    inputs, targets = Label(), Image()

    def examples(self, split):
        return [(side, picture(side)) for side in SIDES]


@moe.register.problem
class Several(MixtureProblem):
    def parts(self):
        kinds = {"shout": (Shout, 2), "lengths": (Lengths, 1), "sides": (Sides, 1)}
        return {name: (kind(self.config), weight) for name, (kind, weight) in kinds.items()}


BLOCKS = "local_2d[block_height=2,block_width=2,flange_height=2,flange_width=2]"
BODIES = {
    "attention_lm_moe": ("shout", {"train.steps": 240}),
    "aligned": ("shout", {}),
    "transformer_moe": ("shout", {"model.layers": "timing,global,cross,moe"}),
    "multimodel": (
        "several",
        {
            "model.layers": "timing,global,cross,moe",
            "conv_block": {"filter_size": 8, "large_kernel": 2},
            "train.steps": 240,
        },
    ),
    "image_transformer": ("draw", {"model.layers": f"timing_nd,{BLOCKS},moe"}),
}


def body_config(name):
    shared = {"model.hidden_size": 32, "model.dropout": 0.02, "moe.router": "top_k"}
    shared |= {"train.steps": 120, "train.checkpoint_every": 60, "train.warmup_steps": 10}
    tiny = TINY | shared
    if name in ("multimodel", "image_transformer"):  # They have no ffn layer.
        del tiny["ffn.hidden_size"]
    return moe.hparams(f"{name}_debug").override(tiny).override(BODIES[name][1])


def train_body(name, folder, mesh="data=1", **options):
    return moe.train(body_config(name), folder, problem=BODIES[name][0], mesh=mesh, **options)


def orders(rows):
    """For `cached.step`."""
    sampler, seeds = Sampler.stack([Sampler.of()] * rows), np.zeros((rows, 4), np.uint32)
    return cached.Orders(np.ones(rows, np.int32), sampler, seeds, np.zeros(1, np.int32), 1, False)


def decoded(model, prompts, max_length):
    slots = cached.prefill(model, prompts, max_length=max_length)
    return cached.step.__wrapped__(model, prompts["task"], slots, orders(len(prompts["tokens"])))[1]
