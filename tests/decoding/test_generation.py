import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.data.tokenizer import ByteTokenizer
from moe_transformer.decoding.sampling import Sampler
from tests.tiny import pack

PROMPTS = ["the c", "", "a dog and a cat sat on the mat", "née"]


@jax.jit
def full_logits(model, batch):
    return model.logits(model(batch)[0])[0]


def greedy_without_a_cache(run, prompt, count):
    context, new = [256, *prompt.encode()][-16:], []
    for _ in range(count):
        new.append(
            int(full_logits(run.model, pack([context], length=16))[len(context) - 1].argmax())
        )
        context = [*context, new[-1]][-8:] if len(context) == 16 else [*context, new[-1]]
    return run.tokenizer.decode(new)


def test_cached_batched_greedy_text_equals_full_passes_past_the_context(trained):
    texts = moe.generate(trained, PROMPTS, max_new_tokens=30, temperature=0)
    assert texts == [greedy_without_a_cache(trained, prompt, 30) for prompt in PROMPTS]
    assert len(set(texts)) > 1


def test_samples_follow_the_seed_and_not_the_batch_or_the_mesh(trained):
    def sample(run=trained, **options):
        return moe.generate(run, [*PROMPTS, PROMPTS[0]], max_new_tokens=30, **options)

    texts = sample()
    assert texts[0] != texts[-1]
    assert texts != sample(seed=1)
    assert texts == sample(batch_size=1)
    assert texts == sample(moe.load(trained.directory, mesh="data=2,expert=2"))


def test_a_continuation_ends_with_its_document(trained):
    tokenizer = ByteTokenizer()
    tokenizer.end_id = ord(" ")
    texts = moe.generate(dataclasses.replace(trained, tokenizer=tokenizer), PROMPTS, top_k=4)
    assert all(text.index(" ") == len(text) - 1 for text in texts)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 5, 3, 1]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1, 25, 9, 1]),
        ({"top_k": 2}, [0, 5, 3, 0]),
        ({"top_k": 99}, [1, 5, 3, 1]),
        ({"top_p": 0.6}, [0, 5, 3, 0]),
        ({"top_p": 1e-50}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_the_sampler_draws_from_the_right_distribution(options, weights):
    keys = jax.random.split(jax.random.key(0), 10_000)
    ids = jax.jit(jax.vmap(Sampler(**options), (0, None)))(keys, jnp.log(jnp.array([1, 5, 3, 1])))
    shares = np.bincount(ids, minlength=4) / len(ids)
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), rtol=0.15)


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_p": 2}, {"batch_size": 0}],
)
def test_impossible_options_are_refused(trained, options):
    with pytest.raises(moe.UserError, match=next(iter(options)).replace("_", "-")):
        moe.generate(trained, ["a"], **options)
