import hashlib

import pytest
import rotation
from operators.opinfo import ENTRIES

COMMITS = [hashlib.sha1(bytes([number])).hexdigest()[:12] for number in range(100)]


def test_each_commit_takes_its_share_of_opinfo_and_together_they_take_all():
    names = {entry.full_name for entry in ENTRIES}
    chosen = [{name for name in names if rotation.is_due(name, 0.12, commit)} for commit in COMMITS]
    assert set.union(*chosen) == names
    assert [len(each) / len(names) for each in chosen] == [pytest.approx(0.12, abs=0.05)] * len(COMMITS)


def test_every_share_of_a_suite_has_its_turn():
    assert {rotation.share_that_is_due(6, commit) for commit in COMMITS} == {1, 2, 3, 4, 5, 6}
