"""Loss and gradients agree on every mesh, noise and dropout included."""

import jax

from moe_transformer.core import sharding
from moe_transformer.core.parameters import demands, layout
from moe_transformer.experiments.checker.documents import ROWS
from moe_transformer.experiments.checker.failures import Untested, case
from moe_transformer.experiments.checker.passes import require_same_pass
from moe_transformer.experiments.checker.subject import Subject

MESHES = (("expert", "context", "data"), ("tensor", "fsdp", "expert"))
"""Each axis has size 2. With fewer than 8 devices, the later ones are left out."""


def axes_to_spare() -> int:
    if not (axes := jax.local_device_count().bit_length() - 1):
        raise Untested("it needs several devices: set JAX_NUM_CPU_DEVICES=8")
    return axes


def mesh_blind(subject: Subject) -> str:
    axes, documents = axes_to_spare(), subject.documents()
    shape = ROWS, documents.row_length * (1 + documents.row_length % 2)
    inputs = documents.lay_out(documents.ragged(), shape)
    texts = []
    # The mesh that shards the sequence gets the mode in which a token also looks ahead.
    modes = subject.modes[-1]._replace(train=True), subject.training
    for names, mode in zip(MESHES, modes, strict=True):
        alone = subject.gradients(mode, inputs)
        sizes = sharding.fitting(dict.fromkeys(names[:axes], 2), demands(subject.module))
        texts.append(text := sharding.mesh_text(sizes))
        mesh = sharding.make_mesh(text, jax.local_devices())
        places = {path: a.sharding for path, a in layout(subject.module, mesh).items()}
        with case(str(mode)), jax.set_mesh(mesh):
            spread = subject.gradients(mode, inputs, jax.device_put(subject.weights, places))
            require_same_pass(alone, spread, inputs, inputs, f"on the mesh {text}")
    return f"on {' and '.join(texts)}"
