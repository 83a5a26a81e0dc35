import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import moe_transformer as moe
from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer
from moe_transformer.decoding.beam import beam_search
from moe_transformer.decoding.sampling import Sampler
from moe_transformer.routing.top_p import in_nucleus
from tests.interop.stored import native_run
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
        ({"top_p": 0.5}, [0, 1, 0, 0]),
        ({"top_p": 0.8}, [0, 5, 3, 0]),
        ({"top_p": 1}, [1, 5, 3, 1]),
        ({"top_p": 1e-50}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_the_sampler_draws_from_the_right_distribution(options, weights):
    keys = jax.random.split(jax.random.key(0), 10_000)
    sampler = Sampler.stack([Sampler.of(**options)] * len(keys))
    ids = jax.jit(Sampler.__call__)(sampler, keys, np.log([[1, 5, 3, 1]] * len(keys)))
    shares = np.bincount(ids, minlength=4) / len(ids)
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), rtol=0.15)


def test_the_nucleus_ends_where_the_probabilities_reach_p_exactly():
    sizes, ranks = np.arange(2, 65)[:, None, None], np.arange(64)
    uniform = np.where(ranks < sizes, 1 / sizes, 0).astype(np.float32)
    wanted = np.minimum(np.arange(1, 64)[:, None], sizes - 1)
    kept = in_nucleus(jnp.asarray(uniform), (wanted / sizes).astype(np.float32))
    np.testing.assert_array_equal(kept, ranks < wanted)
    assert in_nucleus(jnp.array([1, 1e-9]), 1).all()


def test_routes_come_in_the_order_of_the_layers(tmp_path):
    native_run(tmp_path, {"model.layers": "moe*11", "model.scan_repeats": 2})
    routes = moe.route(moe.load(tmp_path, mesh="data=1"), "cat")
    assert list(routes) == [f"decoder/moe_{number}" for number in range(11)]


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_p": 2}, {"batch_size": 0}],
)
def test_impossible_options_are_refused(trained, options):
    with pytest.raises(moe.UserError, match=next(iter(options)).replace("_", "-")):
        moe.generate(trained, ["a"], **options)


def test_a_pair_scores_the_same_wherever_the_space_is(trained):
    early, late = moe.score(trained, [("the ", "cat"), ("the", " cat")])
    assert early == late and late.tokens == 4


def test_a_beam_ends_at_any_stop_token():
    first, later = jnp.log(jnp.array([[[1e-9, 0.1, 0.9]], [[0.5, 0.25, 0.25]]]))

    def advance(state, tokens, _):
        return later.repeat(len(tokens), 0), state

    options = {"size": 2, "length_penalty": 0, "end_id": (1, 2), "max_length": 3}
    assert beam_search(advance, first, (), jnp.array([3]), **options)[1][0, 0].tolist() == [
        2,
        -1,
        -1,
    ]


def test_metrics_compare_with_the_files_text_under_a_lossy_tokenizer(bodies, monkeypatch):
    run = bodies("aligned")
    right, decode = moe.evaluate(run, beam=1), ByteTokenizer.decode
    monkeypatch.setattr(ByteTokenizer, "decode", lambda *a: decode(*a).replace("A", "<unk>"))
    lossy = moe.evaluate(run, beam=1)
    assert right["exact_match"] == 1 and lossy["exact_match"] == pytest.approx(1 / 6)
    assert lossy["bits_per_byte"] == right["bits_per_byte"]
