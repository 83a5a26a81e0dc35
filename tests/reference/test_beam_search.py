import jax.numpy as jnp
import numpy as np
import pytest

from moe_transformer.decoding.beam import beam_search
from tests.reference.vectors import cases, close


@cases("beam_search*")
@pytest.mark.parametrize(("name", "alpha"), [("alpha0", 0.0), ("alpha06", 0.6)])
def test_beam_search(case, name, alpha):
    table, first, size = jnp.asarray(case["logits_table"]), case["initial_ids"], case["beam_size"]
    steps = len(table)

    def search(exact):
        return beam_search(
            lambda step, tokens, _: (table[step, tokens], step + 1),
            table[0, first],
            jnp.ones(len(first), int),
            jnp.full(len(first), steps),
            size=size,
            length_penalty=alpha,
            end_id=case["eos_id"],
            max_length=steps,
            exact=exact,
        )

    ids = case[f"ids_{name}"][..., 1:]
    ids = np.pad(ids, [(0, 0), (0, 0), (0, steps - ids.shape[-1])])
    for exact in (size, 1):  # Stopping early leaves the best one alone.
        scores, tokens = search(exact)
        close(scores[:, :exact], case[f"scores_{name}"][:, :exact])
        np.testing.assert_array_equal(tokens.clip(0)[:, :exact], ids[:, :exact])
