"""Which split a file's path names."""

import collections
import logging
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from moe_transformer import UserError
from moe_transformer.data.readers import uncompressed_name

_log = logging.getLogger(__name__)
HOW = (
    "To say which files are which, set data.train_files, data.validation_files and data.test_files."
)
SPLIT_OF_WORD = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("testing", "test", "t10k"), "test"),
}
_FILLER = {"set", "data", "dataset", "split", "part", "of", "images", "labels", "idx", "ubyte"}
_SUFFIX = re.compile(r"(?<=.)\.[a-z]\w*$", re.I)
Parts = tuple[str, ...]


class Named(NamedTuple):
    split: str = ""
    depth: int = -1
    """Which part of the path names it."""


class _Mention(NamedTuple):
    splits: set[str]
    others: list[str]
    """The name's other words."""
    has_twin: bool
    """Whether a name beside it differs only by naming another split."""


def words(name: str) -> list[str]:
    """Returns a name's words in lower case. A capital starts one, and `trainset` is two."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(rf"\b({'|'.join(SPLIT_OF_WORD)})(?=(data|set|dataset)\b)", r"\1 ", spaced)
    return re.findall(r"t10k|[^\W\d_]+", spaced)


def name_splits(paths: Collection[Parts], *, ends_in_class: bool = False) -> dict[Parts, Named]:
    """Returns each path's split. The outermost name decides, as in train/a_test_of_wills.txt.

    If a path `ends_in_class`, its last part names a split only by naming nothing else.
    """
    below = collections.defaultdict(list)
    for path in filter(None, paths):
        below[path[0]].append(path[1:])
    classes = {name for name, rest in below.items() if ends_in_class and not any(rest)}
    outer = _splits_among(list(below), classes)
    named = dict.fromkeys(paths, Named())
    is_alone = len(set(outer.values())) == 1
    for name, rest in below.items():
        split = outer.get(name)
        if split and not (is_alone and _overrules(name, split, rest, ends_in_class)):
            named |= {(name, *path): Named(split, 0) for path in rest}
        else:
            for path, inner in name_splits(rest, ends_in_class=ends_in_class).items():
                if inner.split:
                    named[name, *path] = Named(inner.split, inner.depth + 1)
    return named


def _overrules(folder: str, split: str, paths: Collection[Parts], may_be_classes: bool) -> bool:
    """Whether the names in the only split's folder are splits themselves. In doubt, it refuses."""
    names = {path[0] for path in paths if path}
    mentions = _mentions(names)
    if may_be_classes:
        mentions = {name: m for name, m in mentions.items() if m.has_twin or not m.others}
    are_several = len(_all_splits(mentions)) > 1
    if are_several and len(mentions) == len(names):
        return True
    for name, mention in sorted(mentions.items()):
        is_plain = not (mention.others or may_be_classes)
        if mention.splits - {split} and (are_several or is_plain):
            raise UserError(
                f"{folder}/{name} is named as {split} data by its folder, and as "
                f"{min(mention.splits - {split})} data by its own name. {HOW}"
            )
    return False


def _splits_among(names: list[str], classes: set[str]) -> dict[str, str]:
    """Returns the split of each name in a folder that names one, and not a book or a class."""
    mentions = _mentions(names)
    doubtful = {name for name, m in mentions.items() if m.others and not m.has_twin}
    doubtful_classes = doubtful & classes
    mentions = {name: m for name, m in mentions.items() if name not in doubtful_classes}
    is_partial = len(mentions) < len(names)

    def is_title(name: str) -> bool:
        is_long = is_partial and len(mentions[name].others) > 1 and name.count(".") < 2
        is_glued = SPLIT_OF_WORD.keys().isdisjoint(re.findall(r"t10k|[^\W\d_]+", name.lower()))
        return name in doubtful and (" " in name or is_long or is_glued)

    if len(_all_splits(mentions)) == 1:
        if is_partial and classes.issuperset(mentions):  # A class named train, beside car and ship.
            return {}
        if all(map(is_title, mentions)):
            _log.warning("%s is read as a title, and not as a split. %s", min(mentions), HOW)
            return {}
    for name, mention in mentions.items():
        if len(splits := sorted(mention.splits)) > 1:
            raise UserError(f"{name} is named as both {splits[0]} and {splits[1]} data. {HOW}")
    return {name: min(mention.splits) for name, mention in mentions.items()}


def _all_splits(mentions: dict[str, _Mention]) -> set[str]:
    return {split for mention in mentions.values() for split in mention.splits}


def _mentions(names: Iterable[str]) -> dict[str, _Mention]:
    # A word is found inside another, as in storiestrain.txt, only where a twin confirms it.
    twins: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in (names := list(names)):
        for word, split in SPLIT_OF_WORD.items():
            if word in (low := name.lower()):
                twins[re.sub(r"\d+", "", low.replace(word, "*", 1))][name] = split
    twinned: dict[str, str] = {}
    for split_by_name in twins.values():
        if len(set(split_by_name.values())) > 1:
            twinned |= split_by_name
    mentions = {}
    for name in names:
        splits = {SPLIT_OF_WORD[word] for word in words(name) if word in SPLIT_OF_WORD}
        if not splits and name in twinned:
            splits = {twinned[name]}
        if splits:
            stem = words(_SUFFIX.sub("", uncompressed_name(name)))
            others = [word for word in stem if word not in SPLIT_OF_WORD and word not in _FILLER]
            mentions[name] = _Mention(splits, others, name in twinned)
    return mentions
