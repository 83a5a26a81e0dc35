"""Under a path with `[` in it, release 1 saved each process's arrays, and never joined them."""

import asyncio
import functools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moe_transformer.storage.writing import copy_folder

_MANIFEST = "manifest.ocdbt"


def readable_item(item: Path) -> Path:
    """Returns the folder of a checkpoint's item or, if that is not joined, of a copy that is."""
    if (item / _MANIFEST).exists() or not (item / "ocdbt.process_0" / _MANIFEST).exists():
        return item
    return Path(_joined_copy(item).name)


@functools.cache
def _joined_copy(item: Path) -> tempfile.TemporaryDirectory[str]:
    """The copy shares the files' space if it can, and lasts as long as the process."""
    import orbax.checkpoint as ocp
    import tensorstore
    from etils import epath

    copy = tempfile.TemporaryDirectory(prefix="moe-checkpoint-")
    copy_folder(item, Path(copy.name))
    context = tensorstore.Context({"cache_pool#ocdbt": {}})
    merge = ocp.type_handlers.merge_ocdbt_per_process_files
    with ThreadPoolExecutor(1) as pool:  # A notebook's own thread has an event loop already.
        pool.submit(asyncio.run, merge(epath.Path(copy.name), context, use_zarr3=False)).result()
    return copy
