"""Joins the processes of a cluster, lets them agree, and ends them together. See docs/hosts.md.

Outside a cluster this process is the leader of one, and nothing here touches the network.
JAX is imported late, because every command passes through `leaving`.
"""

import contextlib
import functools
import ipaddress
import itertools
import json
import logging
import os
import socket
import sys
import traceback
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from moe_transformer.core.errors import TrainingError, UserError

__all__ = ["is_leader", "join", "leaving"]

T = TypeVar("T")

HEARTBEAT_SECONDS = 20
"""After this long without a sign of life from one process, JAX ends all the others."""
GRACE_SECONDS = 5
"""How long a process that failed waits to see whether the others fail with it."""
PATIENCE_SECONDS = 7 * 24 * 3600
"""How long one waits for another. Tokenising or saving can take hours, and heartbeats catch the
dead."""
_rounds = itertools.count()
_shared: list[Exception] = []


def join(
    coordinator: str | None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Call it before any use of JAX. `coordinator` is process 0's HOST:PORT, "auto" or None."""
    options = _options(coordinator, processes, process_id)
    if options is None:
        return
    import jax

    # That service would take SIGTERM, which is ours: it saves the run and stops.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**options, heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
    except ValueError as error:
        raise UserError(
            f"--coordinator {coordinator} found no cluster ({error}) "
            "Give --coordinator HOST:PORT, --processes and --process-id."
        ) from None
    except RuntimeError as error:
        raise UserError(
            f"the cluster at --coordinator {coordinator} cannot start: "
            f"{str(error).splitlines()[0]}. Is an earlier run still using that port?"
        ) from None
    _keep_gloo_on(_address_towards(_state().coordinator_address))
    _keep_stdout_for_python()
    if jax.default_backend() == "cpu":
        # On JAX 0.12, a step hangs in gloo's all-reduce once that cache holds it.
        jax.config.update("jax_enable_compilation_cache", False)
    elif not all_share(jax.config.values["jax_compilation_cache_dir"]):
        # Only process 0 writes that cache. With a hit there alone, the others would wait for
        # ever for its share of a GPU's autotuning.
        jax.config.update("jax_enable_compilation_cache", False)
        if is_leader() and jax.config.values["jax_compilation_cache_dir"]:
            logging.getLogger(__name__).info(
                "the hosts share no compilation cache, so every start compiles. "
                "Set JAX_COMPILATION_CACHE_DIR to a shared folder or a bucket."
            )
    if not is_leader():
        logging.disable(logging.INFO)


def all_share(folder: str | None) -> bool:
    """Whether each process's `folder` is the one that the leader writes to. All must call it."""
    from upath import UPath

    name = from_leader(f".probe-{uuid.uuid4().hex}")
    probe = UPath(folder) / name if folder else None
    if probe and is_leader():
        with contextlib.suppress(OSError):
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.write_bytes(b"")
    gather(None)
    is_seen = gather(probe is not None and probe.exists())
    if probe and is_leader() and is_seen[0]:
        probe.unlink()
    return all(is_seen)


def size() -> int:
    """The number of processes."""
    return _state().num_processes if "jax" in sys.modules else 1


def is_leader() -> bool:
    """Whether this is process 0, which alone writes the run's small files and prints results."""
    return _index() == 0


def gather(value: T) -> list[T]:
    """Each process's `value`, by way of JSON. All must call it, and in the same order."""
    return [value] if size() == 1 else _exchange(str(next(_rounds)), value, PATIENCE_SECONDS)


def from_leader(value: T) -> T:
    return gather(value if is_leader() else None)[0]  # type: ignore[return-value]


def each_from_leader(items: Iterable[T]) -> Iterator[T]:
    """The leader's items, one at a time. The other processes' are not read."""
    source = iter(items if is_leader() else ())
    while True:
        with together():
            one = list(itertools.islice(source, 1))
        if not (one := from_leader(one)):
            return
        yield one[0]


def require_same(values: dict[str, Any]) -> None:
    """Processes that differ would wait for each other for ever, or mix two experiments."""
    first, *others = gather(values)
    for index, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise UserError(
                    f"{name} is {first.get(name)} on process 0, and {other.get(name)} on process "
                    f"{index}. All need the same command, code and data, and one shared --run-dir."
                )


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for every process to finish the block. If one fails in it, all raise its error."""
    try:
        yield
    except (UserError, TrainingError, OSError) as error:
        gather((isinstance(error, TrainingError), str(error)))
        _shared[:] = [error]
        raise
    for index, failure in enumerate(gather(None)):
        if failure:
            is_training, message = failure
            kind = TrainingError if is_training else UserError
            _shared[:] = [kind(f"process {index}: {message}")]
            raise _shared[0]


def is_shared(error: Exception) -> bool:
    """Whether `together` has raised it, and so every process has an error."""
    return error in _shared


@contextlib.contextmanager
def leaving() -> Iterator[None]:
    """Goes round a whole program. In a cluster, no process exits 0 unless all do.

    A process that fails alone skips JAX's shutdown, which would wait for the others as they
    wait for it in a collective.
    """
    try:
        yield
    except BaseException as error:
        if size() == 1:
            raise
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            code = error.code or 0
        else:
            traceback.print_exc()
            code = 1
    else:
        if size() == 1:
            return
        code = 0
    try:
        codes = _exchange("exit", code, GRACE_SECONDS if code else PATIENCE_SECONDS)
    except RuntimeError:
        print("error: a process failed or was lost. Start all again to resume.", file=sys.stderr)
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(code or 1)
    sys.exit(code or max(codes))


def _options(
    coordinator: str | None, processes: int | None, process_id: int | None
) -> dict[str, Any] | None:
    """The arguments of `jax.distributed.initialize`, or None for no cluster."""
    if coordinator in (None, "auto"):
        if (processes, process_id) != (None, None):
            raise UserError("--processes and --process-id go with --coordinator HOST:PORT.")
        return {} if coordinator else None
    host, _, port = str(coordinator).rpartition(":")
    if not (host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 2**16):
        raise UserError(f"--coordinator {coordinator}: use HOST:PORT of process 0, or auto.")
    if processes is None or process_id is None:
        raise UserError(f"--coordinator {coordinator} needs both --processes and --process-id.")
    if not 0 <= process_id < processes:
        raise UserError(
            f"--process-id {process_id} is not one of --processes {processes}: ids count from 0."
        )
    return {
        "coordinator_address": coordinator,
        "num_processes": processes,
        "process_id": process_id,
        "cluster_detection_method": "deactivate",  # Detectors ask a cloud's metadata server.
        "coordinator_bind_address": coordinator if _is_loopback(host) else None,
    }


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _address_towards(coordinator: str) -> str:
    """This host's own, on its route there. Connecting a UDP socket sends nothing."""
    host, _, port = coordinator.rpartition(":")
    family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def _keep_gloo_on(host: str) -> None:
    """The CPU's collectives would listen at the machine's name, which may stand for loopback or
    for a public address. JAX has no option for it."""
    from jax._src import xla_bridge
    from jaxlib import _jax

    gloo = _jax.make_gloo_tcp_collectives(_state().client, hostname=host)
    make_client = functools.partial(xla_bridge.make_cpu_client, gloo)
    xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def _keep_stdout_for_python() -> None:
    """Gloo reports its connections on stdout, where they would break the JSON of `--json`."""
    if (out := sys.__stdout__) and sys.stdout is out:
        out.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", 1, out.encoding, out.errors)
        os.dup2(2, 1)


def _exchange(name: str, value: T, seconds: int) -> list[T]:
    """Through the coordinator's store: a collective would time out, and must queue behind steps."""
    client, folder = _state().client, f"moe/{name}"
    key = f"{folder}/{_index():09}"
    client.key_value_set(key, json.dumps(value))
    client.wait_at_barrier(f"{folder}/written", 1000 * seconds)
    values = [json.loads(text) for _, text in sorted(client.key_value_dir_get(folder))]
    client.wait_at_barrier(f"{folder}/read", 1000 * seconds)
    client.key_value_delete(key)
    return values


def _index() -> int:
    if size() == 1:
        return 0
    import jax

    return jax.process_index()


def _state() -> Any:
    from jax._src import distributed

    return distributed.global_state
