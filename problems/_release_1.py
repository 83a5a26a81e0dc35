"""How release 1 told splits from paths, which `data.legacy_reading` keeps for its runs."""

import re
from collections.abc import Collection

from moe_transformer import UserError

from ._split_names import SPLIT_OF_WORD, Named, Parts


def split_in(name: str) -> str:
    words = re.findall(r"t10k|[^\W\d_]+", name.lower())
    splits = sorted({SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD})
    if len(splits) > 1:
        raise UserError(f"{name} is named as both {splits[0]} and {splits[1]} data. Rename it.")
    return "".join(splits)


def name_splits(paths: Collection[Parts], *, ends_in_class: bool = False) -> dict[Parts, Named]:
    if not ends_in_class:
        return {path: Named(next(filter(None, map(split_in, path)), "")) for path in paths}
    splits = {path: split_in("".join(path[:1])) for path in paths}
    has_splits = (
        all(splits.values())
        or len(set(splits.values()) - {""}) > 1
        or any(splits[path] and path[1:] for path in paths)
    )
    return {path: Named(splits[path], 0) if has_splits else Named() for path in paths}
