"""Which split a file's path names."""

import collections
import logging
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from moe_transformer import UserError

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
_SUFFIXES = re.compile(r"(?<=.)(\.[a-z]\w*)?(\.gz)?$", re.I)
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
    """In lower case. A capital starts one, and `trainset` is two."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(rf"\b({'|'.join(SPLIT_OF_WORD)})(?=(data|set|dataset)\b)", r"\1 ", spaced)
    return re.findall(r"t10k|[^\W\d_]+", spaced)


def name_splits(paths: Collection[Parts], *, ends_in_class: bool = False) -> dict[Parts, Named]:
    """The outermost name decides, so that train/a_test_of_wills.txt is training data.

    If a path `ends_in_class`, its last part names a split only by naming nothing else.
    """
    below = collections.defaultdict(list)
    for path in filter(None, paths):
        below[path[0]].append(path[1:])
    classes = {name for name, rest in below.items() if ends_in_class and not any(rest)}
    outer, found = _splits_among(list(below), classes), dict.fromkeys(paths, Named())
    for name, rest in below.items():
        split = outer.get(name)
        inner = {}
        if not split or len(set(outer.values())) == 1:
            inner = (
                name_splits(rest, ends_in_class=ends_in_class) if not split else _plain_splits(rest)
            )
        splits = {named.split for named in inner.values()}
        if split and not (len(splits) > 1 and "" not in splits):
            for path in rest if len(set(outer.values())) == 1 and not ends_in_class else ():
                _require_no_conflict(name, split, path)
            found |= {(name, *path): Named(split, 0) for path in rest}
        else:
            found |= {(name, *p): Named(s, depth + 1) for p, (s, depth) in inner.items() if s}
    return found


def _plain_splits(paths: Collection[Parts]) -> dict[Parts, Named]:
    """Inside a folder that names a split, only names that are plainly splits can overrule it."""
    tops = list({path[0] for path in paths if path})
    mentions = _mentions(tops)
    plain = {
        name: min(m.splits)
        for name, m in mentions.items()
        if len(m.splits) == 1 and (m.has_twin or not m.others)
    }
    return {path: Named(plain.get(path[0], ""), 0) if path else Named() for path in paths}


def _require_no_conflict(folder: str, split: str, path: Parts) -> None:
    for name, mention in _mentions(path).items():
        if not mention.others and mention.splits - {split}:
            raise UserError(
                f"{'/'.join((folder, *path))} is named as {split} data by {folder}, and as "
                f"{min(mention.splits - {split})} data by {name}. {HOW}"
            )


def _splits_among(names: list[str], classes: set[str]) -> dict[str, str]:
    """Of the names in one folder, those that name a split, and not a book or a class."""
    mentions = _mentions(names)
    doubtful = {name for name, m in mentions.items() if m.others and not m.has_twin}
    titles = {n for n in doubtful if " " in n or (len(mentions[n].others) > 1 and n.count(".") < 2)}
    if len(mentions) == len(names):
        titles = {name for name in titles if " " in name}
    ignored = titles | (doubtful & classes)
    # A class named train, beside car and ship.
    others = {min(m.splits) for name, m in mentions.items() if name not in ignored}
    if len(others) == 1 and len(mentions.keys() - ignored) < len(names):
        ignored |= classes & mentions.keys()
    if titles - classes:
        _log.warning("%s is read as a title, and not as a split. %s", min(titles - classes), HOW)
    found = {name: sorted(m.splits) for name, m in mentions.items() if name not in ignored}
    for name, splits in found.items():
        if len(splits) > 1:
            raise UserError(f"{name} is named as both {splits[0]} and {splits[1]} data. {HOW}")
    return {name: splits[0] for name, splits in found.items()}


def _mentions(names: Iterable[str]) -> dict[str, _Mention]:
    # A word is found inside another, as in storiestrain.txt, only where a twin confirms it.
    twins: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in (names := list(names)):
        for word, split in SPLIT_OF_WORD.items():
            if word in (low := name.lower()):
                twins[re.sub(r"\d+", "0", low.replace(word, "*", 1))][name] = split
    twinned = {
        n: s for each in twins.values() if len(set(each.values())) > 1 for n, s in each.items()
    }
    found = {}
    for name in names:
        splits = {SPLIT_OF_WORD[word] for word in words(name) if word in SPLIT_OF_WORD}
        if splits := splits or {twinned.get(name, "")} - {""}:
            own = words(_SUFFIXES.sub("", name, count=1))
            others = [word for word in own if word not in SPLIT_OF_WORD and word not in _FILLER]
            found[name] = _Mention(splits, others, name in twinned)
    return found
