from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from warptune.storage.db.spans import Span, Spans

spans = st.lists(
    st.builds(
        lambda run, first, more: Span(run, first, first + more),
        st.sampled_from("ab"),
        st.integers(1, 20),
        st.integers(0, 6),
    )
)


def ids(spans):
    return {(run, seq) for run, first, last in spans for seq in range(first, last + 1)}


@settings(derandomize=True, deadline=None, database=None)
@given(spans, spans)
def test_spans_behave_as_sets_of_ids(one, other):
    assert ids(Spans(one) | Spans(other)) == ids(one) | ids(other)
    assert ids(Spans(one) & Spans(other)) == ids(one) & ids(other)
    assert ids(Spans(one) - Spans(other)) == ids(one) - ids(other)
    assert all((a.run, a.last + 1) < (b.run, b.first) for a, b in pairwise(Spans(one)))
