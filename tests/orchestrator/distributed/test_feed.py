import pickle

from orchestrator.distributed.feed import Feed


def test_a_feeding_task_that_starts_again_gets_no_item_and_leaves_an_error():
    feed = Feed(iter("abcd"), ahead=9)
    assert [pickle.loads(feed.take(number)) for number in (0, 1)] == ["a", "b"]
    assert feed.take(0) is None and "was lost" in str(feed.error)
