from itertools import zip_longest

from hypothesis import given, settings
from hypothesis import strategies as st

from safeloader.ranks.dealing import Deal, hosts_of, taken


def global_sequence(lengths, balanced):
    streams = [[(stream, index) for index in range(length)] for stream, length in enumerate(lengths)]
    rounds = zip_longest(*streams) if balanced else zip(*streams, strict=False)
    return [item for each in rounds for item in each if item]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=5),
    st.integers(1, 5),
    st.booleans(),
    st.randoms(),
    st.data(),
)
def test_the_global_sequence_is_dealt_however_far_the_streams_are_read_ahead(
    true, ranks, balanced, rng, data
):
    sequence, deal = global_sequence(true, balanced), Deal(ranks, balanced)
    position = start = data.draw(st.integers(0, len(sequence)))
    hosts = hosts_of(len(true), [1] * ranks, start)
    read = [sum(stream == each for each, _ in sequence[:start]) for stream in range(len(true))]
    # What a state holds: the lengths of the streams that have been passed over, and maybe of others.
    lengths = [length if length < max(read) or rng.random() < 0.3 else None for length in true]
    assert taken(start, lengths) == read
    used, dealt = list(read), []
    for _ in range(200):
        for stream, needed in enumerate(deal.needed(position, lengths)):
            wanted = max(needed, read[stream]) + rng.choice([0, 0, 1, 4])
            read[stream] = min(wanted, true[stream])
            lengths[stream] = true[stream] if wanted > true[stream] else lengths[stream]
        block = deal.block(position, read, lengths, most_moved=8)
        if block.ends:
            break
        for stream, rank in deal.routes(position, block.steps, lengths):
            assert used[stream] < read[stream]
            assert block.moves or hosts[stream] == rank
            dealt.append((rank, (stream, used[stream])))
            used[stream] += 1
        position += block.steps * ranks
    assert block.ends
    rest = sequence[start:]
    assert dealt == [(index % ranks, item) for index, item in enumerate(rest[: len(rest) // ranks * ranks])]


def test_no_item_moves_until_a_rank_has_run_out():
    block = Deal(3, balanced=True).block(0, [9, 4, 9], [None, 4, None], most_moved=99)
    assert (block.steps, block.moves) == (4, False)
