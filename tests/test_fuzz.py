import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from loadtests.fuzz import files, frames, requests
from loadtests.fuzz.guard import OutOfBounds, guarded_device

# Small numbers most of all: lengths, offsets, indices and enums.
edits = st.lists(
    st.tuples(st.integers(0, 400), st.integers(0, 12) | st.integers(0, 255)), max_size=3
)


def edited(seed, changes):
    data = bytearray(seed)
    for offset, byte in changes:
        data[offset % len(data)] = byte
    return bytes(data)


@settings(max_examples=500)
@given(st.sampled_from(list(requests.seeds())), edits)
def test_an_edited_request_is_applied_or_refused(seed, changes):
    requests.run(edited(seed, changes))


@settings(max_examples=1_000)
@given(st.sampled_from(list(frames.seeds())), edits)
def test_edited_frames_end_at_worst_their_connection(seed, changes):
    frames.run(edited(seed, changes))


@settings(max_examples=100)
@given(st.sampled_from(list(files.seeds())), st.just(b"") | st.binary(min_size=3, max_size=3))
@example(b"\x03\xdf8\x00", b"\x008\x00\x00")  # a record without a payload
@example(b"\x09\x17\xee6", b"")  # a definition that has lost its tag
def test_an_edited_file_is_loaded_or_refused(seed, more):
    files.run(seed + more)


def test_the_guard_sees_an_access_out_of_bounds():
    table, out = torch.zeros(4, 2), torch.zeros(1, 2)
    guarded_device().kernels.gather_rows(table, torch.tensor([3]), out)
    with pytest.raises(OutOfBounds):
        guarded_device().kernels.gather_rows(table, torch.tensor([4]), out)
