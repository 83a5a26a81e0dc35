import collections
import dataclasses
import html.parser

import jax
import numpy as np
import pytest
from flax import nnx

import moe_transformer as moe
from moe_transformer.core.context import Context
from moe_transformer.decoding import Routes
from moe_transformer.experiments import report_numbers
from moe_transformer.experiments.reports import experts, routing_analysis
from moe_transformer.layers.attention.base import Attention
from moe_transformer.models import Stack, abstract_model, build_model
from moe_transformer.models.by_layer import in_model_order
from tests.experiments import nesting
from tests.tiny import pack, tiny

MARKUP = '</div><script>alert(1)</script><img src=x onerror="a"> &amp; {{ 7 * 7 }} $x^$\n'


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = collections.Counter(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_shows_markup_as_text(tmp_path):
    (data := tmp_path / "data.txt").write_text(MARKUP * 40)
    config = tiny({"moe.capacity_factor": 1, "train": {"steps": 4, "checkpoint_every": 2}})
    run = moe.train(config, tmp_path / "<i>", problem="text_file", data=data, mesh="data=1")
    page = Page(path := moe.report(run))
    assert path == tmp_path / "<i>/report.html" and MARKUP in page.text
    assert not page.tags["script"] and not page.tags["i"]
    # Curves, load, health, change, pairs and attention.
    assert len(page.sources) == 6 and all(s.startswith("data:image/png") for s in page.sources)


@pytest.mark.parametrize("body", ["multimodel", "image_transformer"])
@pytest.mark.slow
def test_other_bodies_have_a_report(bodies, tmp_path, body):
    text = Page(moe.report(bodies(body), tmp_path / "page.html")).text
    assert "experts got none of" in text and "Attention" in text


@pytest.mark.parametrize("length", [0, 15, 16, 300])
def test_route_gives_each_token_of_a_text_the_experts_that_its_id_hashes_to(trained, length):
    config = tiny({"model.layers": "(moe)*5,mod[share=0.5](moe)", "moe.router": "hash"})
    run = dataclasses.replace(trained, config=config, model=build_model(config, 257))
    found = moe.route(run, text := ("abcde" * 60)[:length])
    assert len(found) == 6
    for layer, routes in found.items():
        assert bytes(routes.token_ids.tolist()).decode() == text
        is_routed = routes.expert_ids[:, 0] >= 0
        np.testing.assert_allclose(routes.gates.sum(1), is_routed)
        assert is_routed.all() or "mod" in layer
        pairs = {(t, *e) for t, e in zip(*(a[is_routed].tolist() for a in routes[:2]), strict=True)}
        assert len(pairs) == len({token for token, *_ in pairs})


def test_routes_are_those_that_the_layer_counts(trained):
    (routes,) = moe.route(trained, "the cat sat").values()
    batch = pack([[256, *b"the cat sat"]], length=16)
    stats = jax.jit(lambda model: model.with_options(trace="routing")(batch)[2])(trained.model)
    first = np.bincount(stats.traces["decoder/moe_0/expert_ids"][0, 0], minlength=4)
    counts = np.bincount(routes.expert_ids.ravel(), minlength=4)
    np.testing.assert_array_equal(counts + first, stats.counts["decoder/moe_0/experts"])


def test_expert_statistics_on_a_case_worked_by_hand():
    ids = np.array([[0, 1], [0, 1], [0, 2], [2, -1]])
    routes = Routes(np.array([7, 7, 8, 9]), ids, np.ones((4, 2)))
    np.testing.assert_allclose(experts.load(routes, 4), np.array([3, 2, 2, 0]) / 7)
    np.testing.assert_allclose(
        experts.together(routes, 4)[:2], [[0, 2 / 3, 1 / 3, 0], [1, 0, 0, 0]]
    )
    assert [experts.typical_tokens(routes, e, 5) for e in (1, 2, 3)] == [[7], [8, 9], []]
    assert experts.change(routes, routes._replace(expert_ids=ids[:, ::-1])) == 0
    assert experts.change(routes, routes._replace(expert_ids=np.where(ids == 1, 3, ids))) == 2 / 7


@pytest.mark.parametrize("name", ["global", "local[window=3]", "lsh", "grouped", "glocal"])
def test_traced_attention_weights_reproduce_the_layers_output(name):
    stack = Stack(tiny(), 16, nnx.Rngs(0), name)
    (layer,) = (part for _, part in nnx.iter_graph(stack) if isinstance(part, Attention))
    batch, x = (
        pack([[1] * 12, [1] * 8], length=20),
        jax.random.normal(jax.random.key(0), (1, 20, 16)),
    )
    context = Context(positions=batch["positions"], segments=batch["segments"], trace="attention")

    @jax.jit
    def both(layer, context):
        y, _, stats = layer(x, context)
        v = layer.keys_and_values(x, context.positions)[1]
        mixed = jax.numpy.einsum("blhs,bshc->blhc", stats.traces["attention"], v)
        return y, mixed.reshape(1, 20, -1) @ layer.w_o[...]

    np.testing.assert_allclose(*both(layer, context), atol=1e-5)


def test_a_moe_inside_a_plug_in_has_all_its_experts_or_is_named_as_missing(trained, monkeypatch):
    monkeypatch.setattr(routing_analysis, "saved_steps", lambda _: [])
    masked = moe.load(trained.directory, settings={"moe.masked_experts": (3,)}, mesh="data=1")
    numbers = report_numbers(nesting.nested(masked, nesting.Renames, monkeypatch))
    layer = numbers["layers"]["decoder/nest_0"]
    assert (len(layer["load"]), layer["dead"], layer["experts_per_token"]) == (4, [3], 2)
    assert numbers["unreported"] == []
    numbers = report_numbers(nesting.nested(masked, nesting.Drops, monkeypatch))
    assert (numbers["layers"], numbers["unreported"]) == ({}, ["decoder/nest_0/held"])


def test_layers_are_listed_as_they_run():
    model = abstract_model(tiny({"model.layers": "moe,mod(moe),(moe)*11"}), 11)
    paths = [f"decoder/moe_{i}" for i in range(12)]
    paths.insert(1, "decoder/mod_0/inner/moe_0")
    paths += ["part/decoder/moe_2", "part/decoder/moe_10"]
    assert in_model_order(model, sorted(paths)) == paths
