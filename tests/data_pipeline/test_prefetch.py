import pytest

from data_pipeline.dataset.prefetch import prefetched


def test_items_and_the_error_come_in_order_and_a_stream_given_up_is_closed():
    made, found = [], []

    def items():
        try:
            for i in range(5):
                made.append(i)
                yield i
            raise KeyError
        finally:
            made.append("closed")

    with pytest.raises(KeyError):
        found.extend(prefetched(items()))
    assert found == [0, 1, 2, 3, 4]
    made.clear()
    stream = prefetched(items())
    assert next(stream) == 0
    stream.close()
    assert made == [0, 1, "closed"]
