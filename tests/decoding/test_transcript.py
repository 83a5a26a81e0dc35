import hypothesis
import hypothesis.strategies as st
import pytest

from moe_transformer.data.tokenizers.tokenizer import ByteTokenizer
from moe_transformer.decoding.framing import Frame
from moe_transformer.decoding.jobs import Job
from moe_transformer.decoding.options import Options
from moe_transformer.decoding.transcript import Transcript, before_stop
from tests.decoding.scripted import TEMPLATE, with_spaces_in_tokens

BYTES, SPACES = ByteTokenizer(), with_spaces_in_tokens(TEMPLATE)
PARTS = [[*text.encode()] for text in ("a", "b", " ", "é", "😀")] + [[0xFF], [0xF0, 0x9F]]


def assert_streams_the_whole(spell, ids, stops):
    transcript, shown, count = Transcript(spell, stops), "", 0
    while count < len(ids) and not transcript.has_stop:
        shown += transcript.add(ids[count])
        count += 1
        assert transcript.has_stop == any(stop in spell(ids[:count]) for stop in stops)
    assert shown + transcript.rest() == before_stop(spell(ids), stops)


@hypothesis.given(
    st.lists(st.sampled_from(PARTS), min_size=30, max_size=60),
    st.lists(st.text("ab é😀", min_size=2, max_size=4), max_size=2),
)
def test_bytes_that_come_one_at_a_time_give_the_text_of_them_all(parts, stops):
    assert_streams_the_whole(BYTES.decode, [byte for part in parts for byte in part], stops)


@hypothesis.given(st.text("ab ", min_size=30, max_size=90))
def test_only_the_first_token_loses_its_space(text):
    assert_streams_the_whole(SPACES.decode, SPACES.encode(text).tolist(), ["a  bb a"])


@pytest.mark.parametrize("token", [ord("a"), 0xFF])
def test_the_work_of_looking_for_a_stop_string_is_in_step_with_the_length(trained, token):
    frame = Frame(trained, trained.model.tasks[0])

    def ids_spelled(length):
        job, sizes = (
            Job(frame, frame.rows.piece([]), Options(stop="x", max_new_tokens=length), 0),
            [],
        )
        job.spell = lambda ids: sizes.append(len(ids)) or BYTES.decode(ids)
        while job.left:
            job.add([token] * 4, [256])
        return sum(sizes)

    assert ids_spelled(2000) < 11 * ids_spelled(200)
