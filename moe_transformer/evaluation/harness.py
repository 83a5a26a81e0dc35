"""A run as a model of EleutherAI's lm-evaluation-harness, under the name `moe`.

It tokenises, truncates, rolls and stops as the harness's own transformers back end does.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lm_eval.models  # noqa: F401 (it adds its own models only to an empty registry)
import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from moe_transformer.core.config import Experiment
from moe_transformer.core.errors import UserError
from moe_transformer.core.progress import progress
from moe_transformer.core.registry import load_user_dir
from moe_transformer.data import ChatTemplate
from moe_transformer.data.packing import NOTHING, Piece
from moe_transformer.data.tokenizers.tokenizer import identity
from moe_transformer.decoding.engine import Engine, bucket
from moe_transformer.decoding.framing import Frame, language_task
from moe_transformer.decoding.jobs import Job
from moe_transformer.decoding.options import Options
from moe_transformer.decoding.packed import score_pieces
from moe_transformer.runs import Run, load
from moe_transformer.runs.record import read_record

_log = logging.getLogger(__name__)
_NEW_TOKENS, _SCORED_TOGETHER = 256, 2048


@register_model("moe")
class HarnessModel(TemplateLM):
    """`max_length` is by default `train.seq_len`, or an imported model's own context length."""

    def __init__(
        self,
        run_dir: Run | str | Path,
        *,
        step: int | str | None = None,
        mesh: str | None = None,
        user_dir: str | None = None,
        max_length: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        if user_dir:
            load_user_dir(user_dir)
        run = run_dir if isinstance(run_dir, Run) else load(str(run_dir), step=step, mesh=mesh)
        self._frame = Frame(run, language_task(run), max_length or _context_length(run))
        self._tokenizer, self._template = run.tokenizer, ChatTemplate(run.tokenizer)
        self._is_imported = "imported" in read_record(run.directory).origin
        self._drops_system = False
        self.max_length = self._frame.rows.length
        self.batch_size = int(str(batch_size)) if str(batch_size).isdecimal() else 16

    @property
    def eot_token_id(self) -> int:
        return self._template.eos_id

    @property
    def prefix_token_id(self) -> int:
        named = self._template.encode(self._template.special_tokens.get("bos_token", "")).tolist()
        return [*named, *self._tokenizer.start_ids, self.eot_token_id][0]

    @property
    def tokenizer_name(self) -> str:
        return identity(self._tokenizer)["sha256"]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._template.source if chat_template else None

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        """A conversation that the template refuses is tried again without its system message."""
        try:
            return self._render(chat_history, add_generation_prompt)
        except UserError:
            others = [message for message in chat_history if message["role"] != "system"]
            text = self._render(others, add_generation_prompt)
        if not self._drops_system:
            _log.warning("the chat template has no system role, so such messages are left out.")
        self._drops_system = True
        return text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Any:
        ids, start = self._encode(string).tolist(), list(self._tokenizer.start_ids)
        return ids if add_special_tokens is False or ids[: len(start)] == start else start + ids

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pieces, found = [], list[Any]()
        for _, context, target in requests:
            if len(target) > self.max_length:
                raise UserError(
                    f"a target has {len(target):,} tokens, and the model's context is "
                    f"{self.max_length:,}. Raise train.seq_len by --set."
                )
            tokens = [*(context or [self.prefix_token_id]), *target][-self.max_length - 1 : -1]
            pieces.append(Piece(NOTHING, np.array(tokens, np.int32), np.array(target, np.int32)))
        self._warn_of_cuts(sum(len(a) + len(b) > self.max_length + 1 for _, a, b in requests))
        for first in progress("scoring", "groups", range(0, len(pieces), _SCORED_TOGETHER)):
            found += score_pieces(self._frame, pieces[first:][:_SCORED_TOGETHER], self.batch_size)
        for (key, *_), result in zip(requests, found, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, tuple(result))
        return [*map(tuple, found)]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> Any:
        owners, windows = [], []
        for number, request in enumerate(requests):
            # An imported model's start token is scored too, as the harness's own back end has it.
            ids = self.tok_encode(request.args[0], add_special_tokens=self._is_imported)
            for pair in utils.get_rolling_token_windows(
                ids, self.prefix_token_id, self.max_length, 1
            ):
                owners.append(number)
                windows.append((None, *utils.make_disjoint_window(pair)))
        log_probs = [log_prob for log_prob, _ in self._loglikelihood_tokens(windows)]
        return np.bincount(np.array(owners, int), log_probs, len(requests)).tolist()

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        if not requests:
            return []
        contexts = [request.args[0] for request in requests]
        prompts = [self.tok_encode(context) or [self.prefix_token_id] for context in contexts]
        jobs = [self._job(i, prompts[i], request.args[1]) for i, request in enumerate(requests)]
        kept = (len(job.piece.tokens) for job in jobs)
        self._warn_of_cuts(sum(len(ids) > n for ids, n in zip(prompts, kept, strict=True)))
        header = self._template.reply_header  # The harness does not say which requests are chats.
        is_chat = all(header in context for context in contexts)
        longest = max(len(job.piece.tokens) + job.left for job in jobs)
        engine = Engine(
            self._frame,
            min(self.batch_size, len(jobs)),
            capacity=bucket(longest, self.max_length),
            stop_ids=self._template.turn_end_ids() if is_chat else [self.eot_token_id],
        )
        texts = []
        for done, job in enumerate(
            progress("generating", "requests", engine.answer(jobs), len(jobs))
        ):
            texts.append(self._answer(job, contexts[done], is_chat))
            self.cache_hook.add_partial("generate_until", requests[done].args, texts[-1])
        return texts

    def _render(self, messages: Any, add_generation_prompt: bool) -> str:
        if add_generation_prompt:
            return self._template.render(messages, add_generation_prompt=True)
        return self._template.render_unfinished(messages)

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            _log.warning(
                f"{count:,} requests lose the start of their prompt, to fit a context of "
                f"{self.max_length:,} tokens. Raise train.seq_len by --set."
            )

    def _encode(self, text: str) -> np.ndarray:
        is_chat = self._template.is_plain and text.startswith(self._template.render([]) or "\0")
        return self._template.encode(text) if is_chat else self._tokenizer.encode(text)

    def _job(self, index: int, prompt: list[int], generation_kwargs: dict[str, Any]) -> Job:
        asked: Any = normalize_gen_kwargs(generation_kwargs, _NEW_TOKENS)
        most, draws = asked.pop("max_gen_toks"), asked.pop("do_sample")
        if most >= self.max_length:
            raise UserError(
                f"this task's max_gen_toks={most:,} leaves no room for its prompts in a context of "
                f"{self.max_length:,} tokens. Lower it, or raise train.seq_len by --set."
            )
        temperature = asked.pop("temperature", 1)
        stop = [
            *filter(None, [*asked.pop("until"), self._template.special_tokens.get("eos_token")])
        ]
        cuts: Any = {name: asked.pop(name, None) or None for name in ("top_k", "top_p")}
        if others := {k: v for k, v in asked.items() if v not in (None, 1)}:
            raise UserError(f"this task's generation_kwargs {others} are not implemented.")
        options = Options(max_new_tokens=most, temperature=temperature * draws, stop=stop, **cuts)
        ids = np.array(prompt[most - self.max_length :], np.int32)
        return Job(self._frame, Piece(NOTHING, ids, NOTHING), options, index)

    def _answer(self, job: Job, context: str, is_chat: bool) -> str:
        """Stop strings end a job with special tokens spelled out, and cut its text without them."""
        ends = self._template.turn_end_ids() if is_chat else ()
        ids = self._template.without_special([i for i in job.new if i not in ends])
        is_reply = is_chat and context.endswith(self._template.reply_header)
        text = self._template.spell_reply(ids) if is_reply else self._tokenizer.decode(ids)
        return postprocess_generated_text(text, [*job.options.stops], None)


def _context_length(run: Run) -> int:
    record = read_record(run.directory)
    length, stored = run.config.train.seq_len, Experiment(record.config).train.seq_len
    longest = record.origin.get("imported", {}).get("max_position_embeddings", 0)
    return max(length, longest) if length == stored else length
