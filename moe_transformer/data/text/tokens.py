"""Language modelling on text that is already tokens."""

import abc
import functools
import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from moe_transformer.core.errors import UserError
from moe_transformer.core.registry import register
from moe_transformer.core.tasks import Task
from moe_transformer.data.problem import Counts, DataConfig, Dataset, Problem
from moe_transformer.data.shards.files import TokenFile
from moe_transformer.data.shards.manifest import MANIFEST_FILE, PROGRESS_FOLDER, Manifest
from moe_transformer.data.text.dataset import StreamDataset
from moe_transformer.data.text.stream import Tokens, TokenStream
from moe_transformer.data.tokenizers.published import PUBLISHED, encode_alike, published_tokenizer
from moe_transformer.data.tokenizers.tokenizer import Tokenizer
from moe_transformer.data.vocabulary import learn
from moe_transformer.storage.paths import is_remote

_log = logging.getLogger(__name__)
_MOST_HELD_OUT = 2**22
_COUNTED_TOKENS = 2**18


class _Split(NamedTuple):
    files: Sequence[TokenFile]
    tokens: Tokens


class TokenProblem(Problem):
    """It reads a folder from `moe prepare`, or else the files that a subclass finds."""

    @abc.abstractmethod
    def token_files(self) -> Mapping[str, Sequence[TokenFile]]:
        """Returns the files by split. With no validation split, the training split's end is one."""

    def tokenizer_hint(self) -> str | None:
        """Returns what the files say made them: a name on the Hugging Face Hub, or a path."""
        return None

    def own_tokenizer(self) -> tuple[str, Tokenizer] | None:
        if not (self.path and (manifest := self._manifest)):
            return None
        return manifest.tokenizer, manifest.load_tokenizer(self.path)

    def prepare(
        self, tokenizer: Tokenizer | None = None, tasks: Sequence[Task] | None = None
    ) -> Dataset:
        files = self._prepared_files() or self.token_files()
        splits = {
            split: _Split(files[split], Tokens(files[split]))
            for split in self.checked_splits(list(files))
        }
        for name, split in splits.items():
            if len(split.tokens) < 2:
                raise UserError(f"the {name} split of {self.name} has too few tokens.")
        if "train" in splits and "validation" not in splits:
            train, whole = files["train"], splits["train"].tokens.span
            held = min(-(-len(whole) // 10), _MOST_HELD_OUT)
            _log.info(f"The last {held:,} tokens of {self.name} are the validation split.")
            splits["train"] = _Split(train, Tokens(train, whole[:-held]))
            splits["validation"] = _Split(train, Tokens(train, whole[-held:]))
        dataset = _TokenDataset(self, splits, self.fitting(tasks)[0])
        dataset.tokenizer = tokenizer or self._new_tokenizer(dataset)
        return dataset

    @functools.cached_property
    def _manifest(self) -> Manifest | None:
        if self.path and is_remote(self.path):
            raise UserError(f"tokens are read at random, so {self.path} must be copied or mounted.")
        marks = (PROGRESS_FOLDER, MANIFEST_FILE)
        is_ours = self.path and any((self.path / mark).exists() for mark in marks)
        return Manifest.read(self.path) if self.path and is_ours else None

    def _prepared_files(self) -> dict[str, list[TokenFile]]:
        files: dict[str, list[TokenFile]] = {}
        if self.path and (manifest := self._manifest):
            for shard in manifest.shards:
                files.setdefault(shard.split, []).append(manifest.token_file(self.path, shard))
                files[shard.split][-1].require_whole(self.path / MANIFEST_FILE)
        return files

    def _new_tokenizer(self, dataset: Dataset) -> Tokenizer:
        config = self.config[DataConfig]
        if not config.tokenizer.startswith(PUBLISHED):
            if stored := self.own_tokenizer():
                return stored[1]
            if register.tokenizer[config.tokenizer].learns:
                raise self._unnamed()
        return learn(config, dataset)

    def _unnamed(self) -> UserError:
        return UserError(
            f"{self.name} is already tokens, so no vocabulary can be learned from it. Name the "
            f"tokenizer that made it: --set data.tokenizer=hf:{self.tokenizer_hint() or 'NAME'}"
        )

    def _require_tokenizer(self, tokenizer: Tokenizer, files: Sequence[TokenFile]) -> None:
        """Refuses another tokenizer than the files hold or name, or than their end tokens show."""
        name = self.config[DataConfig].tokenizer
        maker_name, maker = self.own_tokenizer() or (self.tokenizer_hint(), None)
        if maker_name and not maker and PUBLISHED + maker_name != name:
            try:
                maker = published_tokenizer(PUBLISHED + maker_name)
            except UserError:
                _log.warning(
                    f"{self.name} names the tokenizer {maker_name}, which cannot be had here."
                )
        if maker and not encode_alike(maker, tokenizer):
            raise UserError(
                f"{self.name} was tokenised by {maker_name}, and this run's tokenizer is {name}, "
                "which gives other ids. Use that one, or tokenise the text again."
            )
        ends = {maker.end_id} if maker and self._manifest else set()
        for file in files[:4]:
            ends.update(int(file.read(end - 1, end)[0]) for end in file.document_ends if end)
        if len(ends) == 1 and ends != {tokenizer.end_id}:
            raise UserError(
                f"the documents of {self.name} end in the id {min(ends):,}, and the end token of "
                f"{name} is {tokenizer.end_id:,}. Name the tokenizer that made them by "
                "--set data.tokenizer=hf:NAME."
            )
        if len(ends) > 1:
            _log.warning(f"the documents of {self.name} have no end token, so they run together.")


class _TokenDataset(StreamDataset):
    def __init__(self, problem: TokenProblem, splits: dict[str, _Split], task: Task) -> None:
        super().__init__(problem, splits, task)
        self._problem, self._splits = problem, splits
        self.counts = functools.cache(self.counts)  # type: ignore[method-assign]

    def sample(self) -> Iterator[str]:
        raise self._problem._unnamed()

    def fingerprint(self) -> dict[str, str]:
        """Digests the files' SHA-256s or, where they have none, a few of their places."""
        lines = {}
        for split, (files, tokens) in self._splits.items():
            digest = hashlib.sha256(repr(tokens.span).encode())
            digest.update("".join(file.sha256 for file in files).encode())
            for span in () if files[0].sha256 else tokens.probes(64, 2**12):
                for *_, ids in tokens.pieces(*span):
                    digest.update(ids.astype("<i8").tobytes())
            lines[split] = f"{digest.hexdigest()[:16]} ({len(tokens):,} tokens)"
        return lines

    def open_stream(self, split: str) -> TokenStream:
        files, tokens = self._splits[split]
        if not self._streams:
            self._problem._require_tokenizer(self.tokenizer, files)
        stream = TokenStream(tokens, self.tokenizer, self._config[DataConfig].tokenizer)
        for start, stop in tokens.probes(64, 2**16):  # So that a bad id shows now, if it can.
            stream[start + 1 : stop + 1]
        return stream

    def counts(self, split: str, seq_len: int) -> Counts:
        stream, manifest = self.stream(split), self._problem._manifest
        shards = [shard for shard in manifest.shards if shard.split == split] if manifest else []
        if sum(shard.tokens for shard in shards) == len(stream) - 1:
            return Counts(
                sum(shard.bytes for shard in shards), sum(shard.words for shard in shards)
            )
        pieces = (stream[i : i + _COUNTED_TOKENS] for i in range(1, len(stream), _COUNTED_TOKENS))
        return Counts.of_tokens(self.tokenizer, pieces)
