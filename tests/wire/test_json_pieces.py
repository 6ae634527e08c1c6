"""In pieces, a document decodes and encodes just as it does whole."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.wire import json_pieces
from gateway.wire.json_pieces import decode_in_pieces, encode_in_pieces
from gateway.wire.jsoncodec import encode

TEXTS = st.text('a\\"\n\x01é日😀u', max_size=120)
DOCUMENTS = st.dictionaries(
    TEXTS,
    st.recursive(
        TEXTS | st.integers() | st.none() | st.floats(-1e9, 1e9),
        lambda inner: st.lists(inner, max_size=6) | st.dictionaries(TEXTS, inner, max_size=4),
    ),
    max_size=3,
)


@pytest.fixture(autouse=True, scope="module")
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_pieces, "PIECE", 40)
        yield


@given(DOCUMENTS, st.booleans(), st.sampled_from([None, 1]))
def test_pieces_change_nothing(document, is_ascii, indent):
    written = json.dumps(document, ensure_ascii=is_ascii, indent=indent).encode()
    assert json.dumps(decode_in_pieces(written)) == json.dumps(document)
    assert encode_in_pieces(document) == encode(document)


@pytest.mark.parametrize("fault", [b"\\x", b"\xff", b"\\ud83d", b"\n"])
def test_a_bad_string_is_refused_wherever_it_is_cut(fault):
    for before in range(100):
        with pytest.raises(ValueError):  # noqa: PT011
            decode_in_pieces(b'{"a": "%b%b%b"}' % (b"x" * before, fault, b"y" * 60))


def test_half_an_emoji_is_encoded_as_it_came():
    document = {"a": "x" * 39 + "\ud83d" + "é" * 60}
    assert json.loads(encode_in_pieces(document)) == document
