"""The test for overlap between strided views, compared with a list of all their bytes."""

import itertools
import random

from kvflow.memory.views import any_overlap, near_pairs, view_of


def test_views_overlap_exactly_when_a_count_of_their_bytes_says_so():
    draw, verdicts = random.Random(1), []
    for _ in range(4000):
        strides, views, places = draw.sample([1, 2, 3, 4, 8, 12, 24, 48, 96], 3), [], []
        for _ in range(draw.randint(1, 4)):
            address, run = draw.randrange(1000, 1050), draw.choice([1, 1, 2, 4])
            steps = [
                (draw.randint(1, 3), stride * draw.choice([1, -1])) for stride in strides[draw.randrange(3) :]
            ]
            views.append(view_of(address, run, steps))
            offsets = [[index * stride for index in range(count)] for count, stride in [*steps, (run, 1)]]
            places += [address + sum(each) for each in itertools.product(*offsets)]
        verdicts.append(any_overlap(views))
        assert verdicts[-1] == (len(set(places)) < len(places)), views
    assert min(verdicts.count(True), verdicts.count(False)) > 1000


def test_the_columns_of_one_tensor_are_not_compared_pair_by_pair():
    columns = random.Random(1).sample(range(4096), 1000)
    views = [view_of(4096 + 64 * column, 64, [(61, 64 * 4096), (2, 61 * 64 * 4096)]) for column in columns]
    assert list(near_pairs(views)) == []
    assert list(near_pairs([*views, views[7]])) == [(7, 1000)]
